"""`agent-reach-manage reset_admin`"""

from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand

from reach_project import bootstrap


class Command(BaseCommand):
    help = "Give the user `admin` a new password, and replace the API keys named `admin` with a new one."
    requires_system_checks = []

    def handle(self, **options: Any) -> None:
        location = {} if settings.PRODUCTION else {"Data": str(settings.DATA_DIR)}
        self.stdout.write(bootstrap.format_fields(bootstrap.reset_admin() | location))
