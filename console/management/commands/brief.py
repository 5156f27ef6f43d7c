"""The `brief` command: prints the daily digest and optionally sends it."""

from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.utils import timezone

from console.alerts import delivery, rules
from reach_common.errors import ValidationError
from registry.models import Settings


class Command(BaseCommand):
    help = "Print the current daily digest."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--send", action="store_true", help="also send it to REACH_ALERT_URLS, to test them")

    def handle(self, *, send: bool, **options: Any) -> None:
        settings = Settings.load_current()
        with timezone.override(settings.get_time_zone()):
            digest = rules.build_daily_digest(settings)
        self.stdout.write(f"{digest.title}\n\n{digest.body}")
        if not send:
            return
        if not (urls := delivery.get_destinations().values()):
            raise CommandError("Cannot send the digest: REACH_ALERT_URLS is not set.")
        try:
            failed_url_numbers = [
                str(url_number)
                for url_number, url in enumerate(urls, 1)
                if not delivery.send_notification(url, digest.kind, *delivery.format_alert(digest))
            ]
        except ValidationError as error:
            raise CommandError(error.detail) from None
        if failed_url_numbers:
            raise CommandError(f"Delivery failed for URL number {', '.join(failed_url_numbers)} of REACH_ALERT_URLS.")
