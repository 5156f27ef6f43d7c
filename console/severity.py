"""The severity of anything that the console shows. Each value is also a CSS class."""

from enum import StrEnum


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"
    NEUTRAL = "neutral"  # idle, unknown or deliberately out of service
    OK = "ok"

    @classmethod
    def from_pool(cls, ready_count: int, provider_count: int) -> "Severity":
        if not ready_count:
            return cls.CRITICAL
        return cls.WARNING if ready_count < provider_count else cls.OK
