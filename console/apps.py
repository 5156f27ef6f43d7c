"""App configuration: maintains the Operators group."""

from typing import Any

from django.apps import AppConfig
from django.apps import apps as global_apps
from django.apps.registry import Apps
from django.db.models.signals import post_migrate

OPERATORS_GROUP_NAME = "Operators"
OPERATOR_APP_LABELS = ("console", "messaging", "toolbox", "routing", "registry")


class ConsoleConfig(AppConfig):
    name = "console"

    def ready(self) -> None:
        post_migrate.connect(_ensure_operators_group, sender=self)


def _ensure_operators_group(apps: Apps = global_apps, **_: Any) -> None:
    """Create or update the Operators group, which has every console and admin permission except user management.

    `apps` is the migration state. After a partial migration, the current models' content types would conflict with
    those that a later migration renames.
    """
    from django.contrib.auth.management import create_permissions

    try:
        group_model, permission_model = apps.get_model("auth", "Group"), apps.get_model("auth", "Permission")
    except LookupError:  # auth is not migrated yet
        return
    for app_label in OPERATOR_APP_LABELS:
        create_permissions(global_apps.get_app_config(app_label), verbosity=0, apps=apps)
    group, _created = group_model.objects.get_or_create(name=OPERATORS_GROUP_NAME)
    group.permissions.add(*permission_model.objects.filter(content_type__app_label__in=OPERATOR_APP_LABELS))
