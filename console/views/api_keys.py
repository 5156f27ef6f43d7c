"""Views that create, edit, rotate and revoke API keys."""

from contextlib import nullcontext

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from console.permissions import page_view
from console.views.listing import get_page, get_search_text
from registry import journal
from registry.actions.keys import revoke_api_key, rotate_api_key
from registry.admin.base import get_actor
from registry.admin.keys import ApiKeyForm
from registry.admin.locking import get_unsaved_context
from registry.auth.grants import GRANT_KINDS
from registry.models import ApiKey, Endpoint, Settings


@page_view
def list_api_keys(request: HttpRequest) -> HttpResponse:
    search_text, settings = get_search_text(request), Settings.load_current()
    page = get_page(request, ApiKey.objects.filter(revoked_at=None, name__icontains=search_text))
    rows = [
        (api_key, [(kind, patterns) for kind in GRANT_KINDS if (patterns := getattr(grants, kind))])
        for api_key in page
        for grants in [api_key.get_effective_grants(settings)]
    ]
    return render(request, "console/api_keys.html", {"page": page, "rows": rows, "search_text": search_text})


@page_view
def edit_api_key(request: HttpRequest, key_id: int | None = None) -> HttpResponse:
    """Create an API key, or edit the one with `key_id`."""
    is_post = request.method == "POST"
    with journal.write_transaction() if is_post else nullcontext():
        if is_post and key_id and (revoked_key := ApiKey.objects.filter(pk=key_id, revoked_at__isnull=False).first()):
            context = get_unsaved_context(request, f"{revoked_key} was revoked")
            return render(request, "console/edit_conflict.html", context, status=409)
        existing_key = None if key_id is None else get_object_or_404(ApiKey, pk=key_id, revoked_at=None)
        form = ApiKeyForm(request.POST if is_post else None, instance=existing_key, label_suffix="")
        form.fields["name"].disabled = bool(existing_key)
        form.order_fields(["name", "role", *GRANT_KINDS])
        if not form.is_valid():
            return render(request, "console/edit_api_key.html", {"form": form, "api_key": existing_key})
        saved_key = form.run_action(get_actor(request))
    if existing_key:
        messages.success(request, f"Saved {saved_key}.")
        return redirect("api-keys")
    # Rendered directly: a flash message would put the secret in a cookie.
    context = {"api_key": saved_key, "secret": form.instance.secret, "previous_key_id": None}
    return render(request, "console/api_key_secret.html", context)


@require_POST
@page_view
def handle_rotate(request: HttpRequest, key_id: int) -> HttpResponse:
    new_key, secret = rotate_api_key(key_id, get_actor(request))
    context = {"api_key": new_key, "secret": secret, "previous_key_id": key_id}
    return render(request, "console/api_key_secret.html", context)


@page_view
def handle_revoke(request: HttpRequest, key_id: int) -> HttpResponse:
    """Revoke the API key on POST. A GET shows what depends on it."""
    api_key = get_object_or_404(ApiKey, pk=key_id, revoked_at=None)
    if request.method == "POST":
        revoke_api_key(key_id, get_actor(request))
        messages.success(request, f"Revoked {api_key}.")
        return redirect("api-keys")
    is_last_of_name = not ApiKey.objects.filter(name=api_key.name, revoked_at=None).exclude(pk=key_id).exists()
    endpoint_count = Endpoint.objects.filter(owner=api_key.name, registered=True).count()
    context = {"api_key": api_key, "is_last_of_name": is_last_of_name, "endpoint_count": endpoint_count}
    return render(request, "console/revoke_api_key.html", context)
