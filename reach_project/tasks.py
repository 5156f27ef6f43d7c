"""The periodic task that deletes expired login sessions."""

from celery import shared_task
from django.contrib.sessions.backends.db import SessionStore


@shared_task  # type: ignore[untyped-decorator]
def clear_sessions() -> None:
    SessionStore.clear_expired()
