"""The ASGI entry point: the application of this process."""

import os

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "reach_project.settings")
django.setup(set_prefix=False)

from reach_project.application import RelayApplication
from reach_project.container import build_services

application = RelayApplication(build_services())
