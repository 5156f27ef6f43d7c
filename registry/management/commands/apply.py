"""The `apply` management command, which loads relay.yaml."""

from argparse import ArgumentParser
from pathlib import Path
from textwrap import indent
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from reach_common.errors import Problem
from registry.actions.apply_config import apply_file


class Command(BaseCommand):
    help = "Load a relay.yaml into the running relays."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path)
        parser.add_argument("--dry-run", action="store_true", help="print the changes without applying them")

    def handle(self, *, file: Path, dry_run: bool, **options: Any) -> None:
        try:
            entries, warnings = apply_file(file, dry_run=dry_run)
        except Problem as problem:
            raise CommandError(f"{problem.detail} Nothing was changed.") from None
        for entry in entries if options["verbosity"] else ():
            self.stdout.write(f"{entry} {entry.reason}".rstrip())
            if entry.changes:
                self.stdout.write(indent(entry.summary, "    "))
        for warning in warnings:
            self.stderr.write(warning)
        if options["verbosity"]:
            outcome = "Nothing was changed." if dry_run else "Applied."
            self.stdout.write(outcome if entries else "No difference.")
