"""`agent-reach-manage reset_secret_key`"""

from typing import Any

from django.core.management.base import BaseCommand

from reach_project.secret_key.rotation import reset_secret_key


class Command(BaseCommand):
    help = "Replace a lost secret key with the one that this command runs with."
    requires_system_checks = []

    def handle(self, **options: Any) -> None:
        unreadable_rows = reset_secret_key()
        self.stdout.write("The deployment now uses this secret key.")
        if unreadable_rows:
            self.stdout.write("These cannot be decrypted. Register each endpoint and enter each credential again:")
        for row in unreadable_rows:
            self.stdout.write(f"  {row._meta.verbose_name} {row}")
