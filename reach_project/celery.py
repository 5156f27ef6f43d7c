"""The Celery application, which runs only periodic tasks.

`python -m reach_project.celery` runs beat and a worker in one process, for the embedded deployment.
"""

import gc
import logging
import os
import ssl
import sys
import warnings
from datetime import UTC, datetime
from threading import Lock
from typing import Any

import django
from celery import Celery, Task, beat, signals
from celery.exceptions import Ignore, SecurityWarning
from celery.worker import state as worker_state
from django.conf import settings
from django.db import OperationalError, connection

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "reach_project.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")  # Django's system checks would import every view
# If set for another project, these override our settings, and the worker would connect to that project's broker.
for _name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
    os.environ.pop(f"CELERY_{_name}", None)
django.setup()

from console.findings.latency_drift import DRIFT_CHECK_INTERVAL_SECONDS
from reach_common.db.executor import DatabaseUnavailable, OutageLogger, is_outage
from reach_project.secret_key.fencing import STALE_KEY_MESSAGE
from reach_project.secret_key.verification import SecretKeyMismatchError, check_secret_key
from reach_project.server.process import exit_with_parent, raise_file_limit, schedule_exit, shorten_gil_switch_interval
from registry.actions.health import SCHEDULER_INTERVAL_SECONDS

QUEUE_NAME = "agent_reach"
MAX_QUEUED_TASKS = 1000
WORKER_SHUTDOWN_SECONDS = 25  # within the worker's stop_grace_period in docker-compose.yml
WORKER_DATABASE_TIMEOUT_SECONDS = 600  # no caller waits, and pruning a large table can be slow
TASK_INTERVAL_SECONDS = {  # keep intervals short: the first run is one full interval after beat starts
    "routing.tasks.check_health": SCHEDULER_INTERVAL_SECONDS,
    "routing.tasks.roll_up": 10,
    "routing.tasks.prune": 600,
    "messaging.tasks.prune": 600,
    "context.tasks.prune": 600,
    "protocols.a2a.tasks.prune": 600,
    "console.tasks.review": 5,
    "console.tasks.look_for_drift": DRIFT_CHECK_INTERVAL_SECONDS,
    "console.tasks.send_alerts": 5,
    "console.tasks.prune": 600,
    "reach_project.tasks.clear_sessions": 600,
}

# These tasks mostly wait on the network, so their runs may overlap. Overlapping runs of any other task would only slow
# each other down.
OVERLAPPING_TASKS = {"routing.tasks.check_health", "console.tasks.send_alerts"}

logger = logging.getLogger(__name__)
_outage_logger = OutageLogger("background work")
_task_locks = {task: Lock() for task in TASK_INTERVAL_SECONDS.keys() - OVERLAPPING_TASKS}


class PeriodicTask(Task):  # type: ignore[misc]
    """The base class of every task. It skips expired and overlapping runs, and tolerates database outages."""

    def before_start(self, *_: Any) -> None:
        """Skip an expired task. Celery checks `expires` on receipt, but not after the task has waited for a thread."""
        if self.request.expires and datetime.fromisoformat(self.request.expires) < datetime.now(UTC):
            raise Ignore

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the task. During a database outage, log no traceback and leave the work to the next run."""
        lock = _task_locks.get(self.name)
        if lock and not lock.acquire(blocking=False):
            return None
        try:
            check_secret_key()  # the key may have been rotated, or the database was down at start-up
            return super().__call__(*args, **kwargs)
        except SecretKeyMismatchError:
            logger.error(STALE_KEY_MESSAGE)
            worker_state.should_stop = 1  # requests a warm shutdown with this exit status
            return None
        except DatabaseUnavailable:  # already logged where it was raised
            return None
        except Exception as error:
            if not is_outage(error):
                raise
            _outage_logger.record_failure(error)
            return None
        finally:
            if lock:
                lock.release()


class InMemoryScheduler(beat.Scheduler):  # type: ignore[misc]
    """A beat scheduler that writes no schedule file."""

    def adjust(self, n: float, drift: float = 0) -> float:
        """Return the delay `n` unchanged. Celery's default wakes 10 ms early, then busy-waits until the task is due."""
        return n


app = Celery(
    "agent_reach", task_cls=PeriodicTask, include=sorted({task.rpartition(".")[0] for task in TASK_INTERVAL_SECONDS})
)
app.conf.update(
    broker_url=settings.REDIS_URL or "memory://localhost",
    broker_transport_options={"socket_timeout": 10} if settings.PRODUCTION else {"polling_interval": 0.1},
    broker_connection_max_retries=None,
    # Without a TLS option here or in the URL, kombu accepts any certificate.
    broker_use_ssl=settings.REDIS_URL.startswith("rediss:") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
    task_default_queue=QUEUE_NAME,  # Redis may be shared, and a worker discards tasks that it does not know
    # A task expires when its next run is due, so a stalled worker resumes without a backlog.
    beat_schedule={
        task: {"task": task, "schedule": seconds, "options": {"expires": max(seconds, 5)}}
        for task, seconds in TASK_INTERVAL_SECONDS.items()
    },
    beat_scheduler="reach_project.celery:InMemoryScheduler",
    task_ignore_result=True,
    worker_pool="threads",  # the tasks are I/O-bound
    worker_concurrency=16,
    worker_prefetch_multiplier=0,  # with a limit, the in-memory broker stalls for seconds between acknowledgements
    worker_enable_remote_control=settings.PRODUCTION,
    worker_redirect_stdouts=False,
)


@signals.setup_logging.connect  # type: ignore[untyped-decorator]
def keep_django_logging(**_: Any) -> None:
    """Do nothing. Celery leaves the logging configuration alone if this signal has a receiver."""


@signals.beat_init.connect  # type: ignore[untyped-decorator]
@signals.worker_init.connect  # type: ignore[untyped-decorator]
def exit_on_wrong_secret_key(**_: Any) -> None:
    """Exit if the secret key does not match the database.

    SystemExit is the only exception that Celery propagates from a receiver.
    """
    try:
        check_secret_key()
    except SecretKeyMismatchError as error:
        sys.exit(str(error))
    except OperationalError as error:
        _outage_logger.record_failure(error)
    finally:
        connection.close()


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def prepare_worker(**_: Any) -> None:
    raise_file_limit()
    shorten_gil_switch_interval()
    gc.freeze()  # tasks allocate heavily, and each collection would otherwise traverse every imported module


@signals.worker_shutting_down.connect  # type: ignore[untyped-decorator]
def limit_shutdown_time(**_: Any) -> None:
    """Force an exit after WORKER_SHUTDOWN_SECONDS.

    Every task is a series of transactions, so it is safe to interrupt.
    """
    schedule_exit(WORKER_SHUTDOWN_SECONDS, f"the worker did not stop within {WORKER_SHUTDOWN_SECONDS} s.")


if settings.PRODUCTION:
    from redis import Redis

    from reach_common.db.postgres_connection import TimeoutConnection

    _redis = Redis.from_url(settings.REDIS_URL)

    @signals.after_task_publish.connect  # type: ignore[untyped-decorator]
    def trim_task_queue(**_: Any) -> None:
        """Keep only the newest MAX_QUEUED_TASKS.

        Only workers discard expired tasks, so without one beat would fill Redis.
        """
        _redis.ltrim(QUEUE_NAME, 0, MAX_QUEUED_TASKS - 1)

    @signals.worker_init.connect  # type: ignore[untyped-decorator]
    def set_database_timeout(**_: Any) -> None:
        TimeoutConnection.response_timeout_seconds = WORKER_DATABASE_TIMEOUT_SECONDS


def run_embedded() -> None:
    """Run beat and a worker in this process until the parent relay exits."""
    exit_with_parent()  # every task is a series of transactions, so it is safe to interrupt
    # About running as root; the in-memory broker takes no outside input.
    warnings.simplefilter("ignore", SecurityWarning)
    beat.EmbeddedService(app, thread=True, scheduler_cls=InMemoryScheduler).start()
    worker = app.Worker(quiet=True, without_mingle=True, without_gossip=True, without_heartbeat=True)
    worker.start()
    sys.exit(worker.exitcode)


if __name__ == "__main__":
    run_embedded()
