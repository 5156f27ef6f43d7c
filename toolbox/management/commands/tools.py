"""The `tools import` and `tools export` commands."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from reach_common.documents import loader
from reach_common.errors import Problem
from toolbox.import_export import service

ACTOR = "command line"


class Command(BaseCommand):
    help = "Import tools from an OpenAPI document or a tool file, or export them as a tool file."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="action", required=True)
        import_parser = subparsers.add_parser("import", help="add or update the tools of a file")
        import_parser.add_argument("file", type=Path)
        import_parser.add_argument("--base-url", help="overrides the servers of an OpenAPI document")
        import_parser.add_argument("--auth", help="the name of the credential for an OpenAPI document's tools")
        import_parser.add_argument(
            "--overwrite-edits", action="store_true", help="replace edited values with an OpenAPI document's"
        )
        import_parser.add_argument("--dry-run", action="store_true", help="print the changes without applying them")
        export_parser = subparsers.add_parser("export", help="write a tool file to standard output")
        export_parser.add_argument("names", nargs="*", metavar="NAME", help="default: all tools")

    def handle(self, *, action: str, **options: Any) -> None:
        try:
            if action == "export":
                self.stdout.write(service.export_tools(options["names"] or None), ending="")
            else:
                self._import_file(**options)
        except Problem as problem:
            raise CommandError(problem.detail + (" Nothing was changed." if action == "import" else "")) from None

    def _import_file(
        self,
        *,
        file: Path,
        base_url: str | None,
        auth: str | None,
        overwrite_edits: bool,
        dry_run: bool,
        **options: Any,
    ) -> None:
        text = loader.read_bounded_file(file, service.MAX_DOCUMENT_BYTES)
        result = service.import_tools(
            text, ACTOR, base_url=base_url, auth=auth, overwrite_edits=overwrite_edits, dry_run=dry_run
        )
        for name in result.created:
            self.stdout.write(f"created {name}")
        for heading, lines_by_tool in (
            ("changed", result.format_changes()),
            ("kept edits of", result.format_kept_edits()),
        ):
            for name, lines in lines_by_tool.items():
                self.stdout.write("\n  ".join([f"{heading} {name}", *lines]))
        for name, warning in result.warnings.items():
            self.stdout.write(f"warning {name}: {warning}")
        for name in result.shortened:
            self.stdout.write(
                f"shortened {name}: input_schema is truncated; deeply nested arguments are not validated."
            )
        for name, reason in result.skipped.items():
            self.stdout.write(f"skipped {name}: {reason}")
        counts = (
            f"{len(getattr(result, category))} {category}"
            for category in ("created", "changed", "unchanged", "skipped")
        )
        self.stdout.write(f"{', '.join(counts)}.{' This was a dry run.' if dry_run else ''}")
