"""Enforcement of `config.Quotas`."""

from reach_common.errors import Problem
from registry.auth.key_cache import Caller
from registry.config import Quotas


def check_quota(caller: Caller, quotas: Quotas, quota_name: str, usage: float, remedy: str) -> None:
    """Raise `quota_exceeded` if `usage`, which includes the current request, exceeds the field `quota_name`.

    `remedy` is an imperative clause that tells the caller how to lower its usage.
    """
    limit = getattr(quotas, quota_name)
    if usage > limit and not caller.is_admin:
        raise Problem(
            "quota_exceeded",
            f"API key name {caller.name} would exceed quotas.{quota_name}={limit}. "
            f"{remedy}, or ask an operator to raise the quota.",
        )
