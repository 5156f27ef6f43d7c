"""In-memory cache of the subscriptions, revalidated in each transaction that reads it.

With a stale cache, a new subscription would miss its first messages.
"""

from fnmatch import fnmatchcase
from functools import lru_cache

from messaging.grants import SubscriberGrants
from messaging.models import Subscription
from messaging.sql import subscription_table
from reach_common.db.raw_sql import Row
from registry.journal import Topic
from registry.models import JournalEntry, Settings

MAX_CACHED_TOPICS = 10_000


class SubscriptionSnapshot:
    """All subscriptions at one time, with the settings and the grants that apply to them."""

    def __init__(self) -> None:
        self.settings = Settings.load_current()
        self.grants = SubscriberGrants(self.settings)
        subscriptions = list(Subscription.objects.all())
        self.by_address = {subscription.address: subscription for subscription in subscriptions}
        self.active_by_id: dict[int, Subscription] = {
            subscription.pk: subscription
            for subscription in subscriptions
            if not self.grants.is_suspended(subscription)
        }
        self.match_topic = lru_cache(MAX_CACHED_TOPICS)(self._match_topic_uncached)

    def _match_topic_uncached(self, topic: str) -> list[Subscription]:
        return [
            subscription
            for subscription in self.active_by_id.values()
            if any(fnmatchcase(topic, pattern) for pattern in subscription.topics)
        ]


class SubscriptionCache:
    """Holds the latest SubscriptionSnapshot. It is not thread-safe."""

    def __init__(self) -> None:
        self._snapshot: SubscriptionSnapshot | None = None
        self._revision: Row = ()
        self._journal_position = 0

    def get_snapshot(self) -> SubscriptionSnapshot:
        """Return the snapshot, after reloading it if a subscription, an API key or a setting has changed."""
        revision, journal_position = subscription_table.get_revision()
        if self._snapshot is None or revision != self._revision or self._has_config_changed(journal_position):
            self._snapshot = SubscriptionSnapshot()
        self._revision, self._journal_position = revision, journal_position
        return self._snapshot

    def _has_config_changed(self, journal_position: int) -> bool:
        if journal_position <= self._journal_position:
            return journal_position < self._journal_position  # the database was restored from a backup
        new_entries = JournalEntry.objects.filter(pk__gt=self._journal_position)
        return new_entries.filter(topic__in=[Topic.KEY, Topic.SETTINGS]).exists()
