"""`agent-reach-manage restore BACKUP`"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError

from reach_project.data.backups import restore_backup


class Command(BaseCommand):
    help = "Restore a backup into the data directory of an embedded deployment, which must be empty."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("backup", type=Path, help="a directory created by the `backup` command")

    def handle(self, *, backup: Path, verbosity: int, **options: Any) -> None:
        if settings.PRODUCTION:
            raise CommandError(
                "`restore` supports only the embedded deployment. For PostgreSQL, restore a dump with pg_restore, "
                "or a data directory with `move_from`: see docs/data.md."
            )
        restore_backup(backup, settings.DATA_DIR)
        if verbosity:
            self.stdout.write(f"Restored {backup} to {settings.DATA_DIR}. Start the relay.")
