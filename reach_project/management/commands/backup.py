"""`agent-reach-manage backup DIRECTORY`"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError

from reach_project.data.backups import create_backup


class Command(BaseCommand):
    help = "Copy the embedded database and secret key into a new, private directory. The relay may be running."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("directory", type=Path, help="the backup directory, which must not exist yet")

    def handle(self, *, directory: Path, verbosity: int, **options: Any) -> None:
        if settings.PRODUCTION:
            raise CommandError("`backup` is for embedded deployments. For PostgreSQL, use pg_dump: see docs/data.md.")
        create_backup(settings.DATA_DIR, directory)
        if verbosity:
            self.stdout.write(
                f"Backed up {settings.DATA_DIR} to {directory}. It contains the secret key: keep it private."
            )
