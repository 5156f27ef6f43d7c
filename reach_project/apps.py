"""The project's Django app, which installs the checks for a stale secret key."""

from django.apps import AppConfig, apps
from django.db.models.signals import pre_save


class ProjectConfig(AppConfig):
    name = "reach_project"

    def ready(self) -> None:
        from reach_common import crypto
        from reach_project.secret_key.fencing import refuse_stale_write

        for model in apps.get_models():
            if crypto.list_encrypted_fields(model):
                pre_save.connect(refuse_stale_write, sender=model)
