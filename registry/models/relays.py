"""The running relays."""

from collections import Counter
from datetime import timedelta
from typing import Self

from django.db import models
from django.db.models.functions import Now
from django.utils import timezone


class RelayInstance(models.Model):
    """The latest heartbeat of a running relay."""

    HEARTBEAT_TIMEOUT = timedelta(seconds=6)  # a relay with no heartbeat for this long is considered dead

    id = models.CharField(max_length=32, primary_key=True)
    name = models.CharField(max_length=300)  # host and port; unlike `id`, stable across restarts
    started_at = models.DateTimeField(default=timezone.now)
    seen_at = models.DateTimeField()  # by the database's clock, so that clock skew between relays is harmless
    redis_unavailable = models.BooleanField(default=False)
    backlog = models.JSONField(default=dict)  # the number of calls queued behind a limit, by agent_id

    def __str__(self) -> str:
        return self.id

    @classmethod
    def filter_live(cls) -> models.QuerySet[Self]:
        return cls.objects.filter(seen_at__gte=Now() - cls.HEARTBEAT_TIMEOUT)

    @classmethod
    def sum_backlogs(cls) -> Counter[str]:
        return sum(map(Counter, cls.filter_live().values_list("backlog", flat=True)), Counter())
