"""An in-memory cache of active API keys, so that authentication needs no database query."""

from collections.abc import Callable
from dataclasses import dataclass

from reach_common import crypto
from registry.auth.grants import Grants
from registry.journal import Topic
from registry.models import ApiKey, Settings
from registry.replication.follower import ChangedSubjects


@dataclass(frozen=True, slots=True)
class Caller:
    """The identity and permissions of an authenticated API key."""

    name: str
    role: str
    grants: Grants
    key_id: int = 0
    max_concurrency: int | None = None
    rate_per_second: float | None = None
    operator: str = ""  # the console user who acts on behalf of the API key, as a journal actor

    @property
    def is_admin(self) -> bool:
        return self.role == ApiKey.Role.ADMIN

    @property
    def actor(self) -> str:
        return self.operator or f"key {self.name}"


class ApiKeyCache:
    """A ReplicatedCache of one Caller per active API key. A change replaces the Caller, so `is` detects it."""

    def __init__(self) -> None:
        self._callers_by_digest: dict[str, Caller] = {}
        self._callers_by_id: dict[int, Caller] = {}
        self.active_names: set[str] = set()

    def get_by_api_key(self, api_key: bytes) -> Caller | None:
        return self._callers_by_digest.get(crypto.hash_api_key(api_key))

    def get_by_digest(self, digest: str) -> Caller | None:
        return self._callers_by_digest.get(digest)

    def get_by_id(self, key_id: int) -> Caller | None:
        return self._callers_by_id.get(key_id)

    def load_changes(self, changed_subjects: ChangedSubjects | None) -> Callable[[], None]:
        if changed_subjects is not None and not changed_subjects[Topic.KEY]:
            return lambda: None
        rows = ApiKey.objects.all()
        api_keys = list(rows if changed_subjects is None else rows.filter(name__in=changed_subjects[Topic.KEY]))
        settings = Settings.load_current()

        def apply_changes() -> None:
            if changed_subjects is None:
                self._callers_by_digest.clear()
            for api_key in api_keys:
                if api_key.revoked_at:
                    self._callers_by_digest.pop(api_key.digest, None)
                else:
                    self._callers_by_digest[api_key.digest] = Caller(
                        api_key.name,
                        api_key.role,
                        api_key.get_effective_grants(settings),
                        key_id=api_key.pk,
                        max_concurrency=api_key.max_concurrency,
                        rate_per_second=api_key.rate_per_second,
                    )
            self._callers_by_id = {caller.key_id: caller for caller in self._callers_by_digest.values()}
            self.active_names = {caller.name for caller in self._callers_by_digest.values()}

        return apply_changes
