"""Runs each periodic Celery task once and prints its duration. Run it with a relay's environment variables."""

import time

from django.utils import timezone

from reach_project.celery import TASK_INTERVAL_SECONDS, app
from registry.models import Endpoint


def main() -> None:
    app.loader.import_default_modules()
    run_started_at = timezone.now()
    print("| Task | Interval | Duration |\n|---|--:|--:|")
    for name, interval_seconds in TASK_INTERVAL_SECONDS.items():
        started_at = time.monotonic()
        app.tasks[name]()
        print(f"| `{name}` | {interval_seconds:g} s | {time.monotonic() - started_at:.2f} s |", flush=True)
    checked_endpoints = Endpoint.objects.filter(checked_at__gte=run_started_at)
    failed_endpoints = checked_endpoints.exclude(failed_checks=0)
    print(f"\nThat stored {checked_endpoints.count():,} health checks, of which {failed_endpoints.count():,} failed.")


if __name__ == "__main__":
    main()
