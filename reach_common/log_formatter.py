"""Redacts every log record, because libraries quote connection URLs in their messages and exceptions."""

import logging
import os
import re
from functools import cached_property

from django.conf import settings

from reach_common.redaction import redact_secrets
from reach_common.secret_forms import Secret, Secrets, collect_endpoint_secrets

# Apprise URLs carry their tokens in any component, the host and the path included.
_ALERT_URL_TOKEN = re.compile(r"[\w~+%-]{12,}")


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_secrets(super().format(record), self._secrets)

    @cached_property
    def _secrets(self) -> Secrets:
        passwords = settings.DATABASES["default"].get("PASSWORD"), os.environ.get("AGENT_REACH_KAFKA_PASSWORD")
        values = [settings.SECRET_KEY, *passwords, *_ALERT_URL_TOKEN.findall(settings.ALERT_URLS)]
        urls = [settings.DATABASE_URL, settings.REDIS_URL, *re.split(r"[\s,]+", settings.ALERT_URLS)]
        return (*(Secret(value) for value in values if value), *collect_endpoint_secrets(None, *urls))
