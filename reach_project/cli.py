"""The agent-reach-relay command."""

import argparse
import gc
import os
import sys
from pathlib import Path

import django
from django.core.exceptions import ImproperlyConfigured

from reach_project.environment import get_default_data_directory, read_variable
from reach_project.server.listener import bind_listener


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("agent-reach-relay", description="Serve the Agent-Reach API and console.")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a relay.yaml to load")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=9000, help="default: %(default)s")
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help=f"default: {get_default_data_directory('relay')}")
    parser.add_argument("--demo", action="store_true", help="add example agents and light traffic")
    parser.add_argument("--no-background", action="store_true", help="start no Celery beat and worker")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    gc.disable()  # imports allocate many objects and produce no garbage
    uses_demo_directory = options.demo and not (
        options.data_dir or read_variable("REACH_DATA_DIR") or read_variable("DATABASE_URL")
    )
    if data_directory := get_default_data_directory("demo") if uses_demo_directory else options.data_dir:
        os.environ["REACH_DATA_DIR"] = str(data_directory.resolve())
    os.environ["DJANGO_SETTINGS_MODULE"] = "reach_project.settings"
    # Bind first. The generated secrets are printed only once, so an unusable port must fail before they are created.
    listener = bind_listener(options.host, options.port)
    try:
        django.setup()
    except ImproperlyConfigured as error:
        sys.exit(str(error))

    from reach_project.server.main import run_relay

    gc.freeze()
    gc.enable()
    run_relay(
        listener,
        options.config,
        run_celery=not options.no_background,
        is_demo=options.demo,
        is_disposable=uses_demo_directory,
    )


if __name__ == "__main__":
    main()
