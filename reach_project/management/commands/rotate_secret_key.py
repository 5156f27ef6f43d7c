"""`agent-reach-manage rotate_secret_key`"""

from typing import Any

from django.core.management.base import BaseCommand

from reach_project.environment import read_variable
from reach_project.secret_key.rotation import rotate_secret_key
from reach_project.secret_key.verification import get_key_file


class Command(BaseCommand):
    help = (
        "Re-encrypt the stored tokens and credentials with a new secret key. A key that is read from a file is "
        "generated and replaced there. Otherwise pass the new key in REACH_NEW_SECRET_KEY."
    )
    requires_system_checks = []

    def handle(self, *, verbosity: int, **options: Any) -> None:
        rotate_secret_key(read_variable("REACH_NEW_SECRET_KEY"))
        if verbosity:
            key_file = get_key_file()
            location = f"The new key is in {key_file}." if key_file else "Set REACH_SECRET_KEY to the new key."
            self.stdout.write(f"Rotated the secret key. {location} Running relays and workers exit: restart them.")
