"""`agent-reach-manage move_from DIRECTORY`"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError

from reach_project.data.sqlite_to_postgres import copy_to_postgres


class Command(BaseCommand):
    help = "Copy all the data of a stopped embedded relay into the empty PostgreSQL database in DATABASE_URL."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("directory", type=Path, help="the embedded relay's data directory, or a backup")

    def handle(self, *, directory: Path, verbosity: int, **options: Any) -> None:
        def print_progress(table: str, row_count: int) -> None:
            if verbosity and row_count:
                self.stdout.write(f"{row_count:>13,}  {table}")
                self.stdout.flush()

        if not settings.PRODUCTION:
            raise CommandError("Set DATABASE_URL, REDIS_URL and REACH_SECRET_KEY to those of the new deployment.")
        try:
            total_row_count = copy_to_postgres(directory, print_progress)
        except CommandError as error:
            raise CommandError(f"{str(error).rstrip()}\nNothing was moved.") from None
        if verbosity:
            self.stdout.write(f"Moved {total_row_count:,} rows. {directory} is unchanged; do not start a relay on it.")
