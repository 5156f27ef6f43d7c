"""`agent-reach-manage prepare [--config FILE]`"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from reach_common.errors import Problem
from reach_project import bootstrap


class Command(BaseCommand):
    help = "Apply migrations, load relay.yaml, and create the first login and admin API key."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--config", type=Path)

    def handle(self, *, config: Path | None, **options: Any) -> None:
        try:
            new_secrets = bootstrap.prepare_deployment(config)
        except Problem as problem:
            raise CommandError(problem.detail) from None
        if new_secrets:
            self.stdout.write(f"These secrets are shown only once:\n{bootstrap.format_fields(new_secrets)}")
