"""Fencing after a rotation: a relay with the old secret key writes no encrypted value, and shuts down."""

import logging
import os
import signal
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.db.models import Model

from reach_common import crypto
from reach_common.db.executor import DatabaseUnavailable
from reach_common.errors import Problem
from reach_project.models import SecretKeyFingerprint
from registry.replication.follower import ChangedSubjects
from routing.lifecycle import RelayLifecycle

STALE_KEY_MESSAGE = "The secret key has changed since this process started. Restart it with the new REACH_SECRET_KEY."

logger = logging.getLogger(__name__)


def is_key_stale() -> bool:
    return SecretKeyFingerprint.get_stored() not in (None, crypto.compute_fingerprint(settings.SECRET_KEY))


def refuse_stale_write(sender: type[Model], instance: Model, **_: Any) -> None:
    """Reject a save of encrypted fields if this process's secret key is stale. This is a `pre_save` receiver.

    Actions and the rotation both hold the journal's lock, so they cannot overlap.
    """
    if any(getattr(instance, field) for field in crypto.list_encrypted_fields(sender)) and is_key_stale():
        raise Problem(
            "unavailable", "This relay has an outdated secret key and is shutting down.", retry_after_seconds=1
        )


class RotationWatcher:
    """A replicated cache that holds no data. It checks the secret key whenever the journal changes."""

    def __init__(self, lifecycle: RelayLifecycle) -> None:
        self._lifecycle = lifecycle
        self.has_stopped_relay = False

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        if not is_key_stale():
            return lambda: None
        if self._lifecycle.is_ready and not self.has_stopped_relay:  # a second SIGTERM would abort the calls in flight
            self.has_stopped_relay = True
            logger.error("The secret key has changed. This relay finishes its calls and exits.")
            os.kill(os.getpid(), signal.SIGTERM)
        # The journal follower then discards what it read, so in-flight calls keep the tokens decrypted earlier.
        raise DatabaseUnavailable
