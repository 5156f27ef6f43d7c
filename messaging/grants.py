"""Checks of the `subscribes` grant. Suspension of a subscription is derived from the API keys, and is never stored."""

from collections.abc import Collection

from messaging.models import Subscription
from reach_common.errors import Problem
from registry.auth.grants import is_granted
from registry.config import Settings
from registry.models import ApiKey


class SubscriberGrants:
    """The `subscribes` grants of the active API keys of `owner`, or by default of all subscription owners."""

    def __init__(self, settings: Settings, owner: str | None = None) -> None:
        self._grants_by_owner: dict[str, list[tuple[str, ...]]] = {}
        for api_key in ApiKey.objects.filter(name__in=[owner] if owner else Subscription.objects.values("owner")):
            grants = self._grants_by_owner.setdefault(api_key.name, [])
            if not api_key.revoked_at:
                grants.append(api_key.get_effective_grants(settings).subscribes)

    def is_denied(self, owner: str, topics: Collection[str]) -> bool:
        """Return whether each API key named `owner` is revoked or lacks the grant for one of `topics`."""
        grants = self._grants_by_owner.get(owner)
        return grants is not None and not any(all(is_granted(grant, topic) for topic in topics) for grant in grants)

    def is_suspended(self, subscription: Subscription) -> bool:
        return self.is_denied(subscription.owner, subscription.topics)


def find_grant_problem(topics: list[str], subscribes_grant: tuple[str, ...]) -> Problem | None:
    """Return a `forbidden` Problem if `subscribes_grant` does not cover all of `topics`."""
    for topic in topics:
        if not is_granted(subscribes_grant, topic):
            detail = f"This API key may not subscribe to {topic}. Ask an operator to add it to the `subscribes` grant."
            return Problem("forbidden", detail)
    return None


def build_suspended_problem(subscription: Subscription) -> Problem:
    return Problem(
        "forbidden",
        f"Subscription {subscription} is suspended: no active API key named {subscription.owner} has all of "
        f"{', '.join(subscription.topics)} in its `subscribes` grant.",
    )


def build_not_found_problem(subscription_name: str) -> Problem:
    """Return the error for a subscription that does not exist, or that belongs to another API key name."""
    return Problem(
        "not_found",
        f"This API key has no subscription {subscription_name}. "
        f"Create it with PUT /api/subscriptions/{subscription_name}.",
    )
