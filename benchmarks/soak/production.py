"""The production scenario: two relays, Celery, PostgreSQL and Redis, killed and paused in a seeded order."""

import os
import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.soak.deployment import STABLE_RELAY, SoakDeployment
from benchmarks.soak.faults import Fault, FaultWindow
from benchmarks.soak.fixtures import OTHER_AGENT, TOOL_AGENT
from benchmarks.soak.managed_process import ManagedProcess
from benchmarks.support.harness import BenchmarkHarness, BenchmarkRelay
from tests.support.deployments.database_servers import DatabaseServers

OTHER_RELAY = "relay-2"
MIN_FAULT_SECONDS, MAX_FAULT_SECONDS = 2, 25
FAULT_PAIRS_PER_CYCLE = 4


def set_up_scenario(
    harness: BenchmarkHarness, log_directory: Path, seed: int
) -> tuple[SoakDeployment, Iterator[FaultWindow]]:
    servers = harness.enter_context(closing(DatabaseServers()))
    deployment = SoakDeployment(harness, log_directory, servers.create_database())
    for name in (STABLE_RELAY, OTHER_RELAY):
        deployment.start_relay(name, "--no-background")
    for name in ("worker", "beat"):
        deployment.start_celery(name)
    deployment.start_agents()
    return deployment, _generate_fault_windows(servers, deployment.processes, Random(seed))


def _generate_fault_windows(
    servers: DatabaseServers, processes: dict[str, ManagedProcess | BenchmarkRelay], random: Random
) -> Iterator[FaultWindow]:
    """Yield cycles of fault windows indefinitely. A cycle has every fault once and a few pairs, shuffled."""

    def create_kill_fault(label: str, name: str) -> Fault:
        return Fault(f"kill {label}", partial(_kill_and_restart, processes[name]))

    def create_pause_fault(label: str, name: str) -> Fault:
        return Fault(f"pause {label}", lambda: servers.suspend_server(processes[name].process), name)

    while True:
        agents = random.sample([TOOL_AGENT, OTHER_AGENT], 2)
        faults_by_target = [
            [
                create_kill_fault("a relay", OTHER_RELAY),
                create_pause_fault("a relay", random.choice([STABLE_RELAY, OTHER_RELAY])),
            ],
            [create_kill_fault("an agent", agents[0]), create_pause_fault("an agent", agents[1])],
            [create_kill_fault("the worker", "worker"), create_pause_fault("the worker", "worker")],
            [create_kill_fault("beat", "beat"), create_pause_fault("beat", "beat")],
            [
                Fault("kill Redis", partial(_kill_and_restart_redis, servers)),
                Fault("pause Redis", lambda: servers.suspend_server(servers.redis)),
            ],
            [
                Fault("kill PostgreSQL", partial(_kill_and_restart_postgres, servers)),
                Fault("pause PostgreSQL", lambda: servers.suspend_server(servers.postgres)),
            ],
        ]
        schedule: list[tuple[Fault, ...]] = [(fault,) for faults in faults_by_target for fault in faults]
        for _ in range(FAULT_PAIRS_PER_CYCLE):
            # Faults are repaired in reverse order, so a store is running again before a relay restarts.
            schedule.append(
                tuple(random.choice(faults_by_target[index]) for index in sorted(random.sample(range(6), 2)))
            )
        random.shuffle(schedule)
        yield from (FaultWindow(faults, random.uniform(MIN_FAULT_SECONDS, MAX_FAULT_SECONDS)) for faults in schedule)


@contextmanager
def _kill_and_restart(process: ManagedProcess | BenchmarkRelay) -> Iterator[None]:
    process.kill()
    yield
    process.start()
    if isinstance(process, BenchmarkRelay):
        process.wait_until_ready()


@contextmanager
def _kill_and_restart_redis(servers: DatabaseServers) -> Iterator[None]:
    """Kill Redis, and restart it with no data on exit."""
    servers.redis.kill()
    servers.redis.wait()
    yield
    servers.start_redis()


@contextmanager
def _kill_and_restart_postgres(servers: DatabaseServers) -> Iterator[None]:
    """Kill PostgreSQL and all its backends, so that the restart on exit runs crash recovery."""
    pid = servers.postgres.pid
    servers.postgres.send_signal(signal.SIGSTOP)
    for child_pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(ProcessLookupError):
            os.kill(int(child_pid), signal.SIGKILL)
    servers.postgres.kill()
    servers.postgres.wait()
    yield
    servers.start_postgres()
