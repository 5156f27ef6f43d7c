"""Views for the Messages tab: the topic graph and the subscription list."""

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from console.permissions import page_view
from console.views.listing import get_page, get_search_text
from console.visualization.topic_graph import build_topic_graph
from messaging import actions, backlog_queries
from messaging.models import Subscription
from registry.admin.base import get_actor
from registry.auth.grants import is_granted
from registry.models import Settings

MAX_ADDRESS_LENGTH = 257  # of a subscription's "owner/name"


@page_view
def list_subscriptions(request: HttpRequest) -> HttpResponse:
    search_text, all_backlogs = get_search_text(request), backlog_queries.get_backlog_stats(Subscription.objects.all())
    if address := request.GET.get("subscription", "")[:MAX_ADDRESS_LENGTH]:
        search_text = address.partition("/")[0]
        matching_backlogs = [backlog for backlog in all_backlogs if str(backlog.subscription) == address]
    else:
        matching_backlogs = [backlog for backlog in all_backlogs if _matches_search(backlog.subscription, search_text)]
    active_subscriptions = [backlog.subscription for backlog in all_backlogs if not backlog.is_suspended]
    context = {
        "graph": build_topic_graph(active_subscriptions, search_text),
        "page": get_page(request, backlog_queries.sort_by_severity(matching_backlogs)),
        "nearly_full_backlog": backlog_queries.NEARLY_FULL_RATIO * Settings.load_current().messages.max_backlog,
        "search_text": search_text,
    }
    return render(request, "console/subscriptions.html", context)


@page_view
def delete_subscription(request: HttpRequest, subscription_id: int) -> HttpResponse:
    """Delete the subscription on POST. A GET shows the messages and dead letters that would be deleted with it."""
    rows = backlog_queries.get_backlog_stats(Subscription.objects.filter(pk=subscription_id))
    if not rows:
        raise Http404
    subscription = rows[0].subscription
    if request.method == "POST":
        actions.delete_subscription(subscription.owner, subscription.name, get_actor(request))
        messages.success(request, f"Deleted {subscription}.")
        return redirect("subscriptions")
    return render(request, "console/delete_subscription.html", {"stats": rows[0], "subscription": subscription})


def _matches_search(subscription: Subscription, search_text: str) -> bool:
    names = str(subscription), *subscription.topics
    matches_name = any(search_text.casefold() in name.casefold() for name in names)
    return matches_name or is_granted(tuple(subscription.topics), search_text)
