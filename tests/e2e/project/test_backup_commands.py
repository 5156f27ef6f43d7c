"""`backup` and `restore` on the embedded deployment, while a relay writes."""

import shutil
import signal
import threading

import pytest
from django.core.management import CommandError

from reach_project.data.backups import restore_backup
from tests.support.clients.messaging import SubscriptionClient, publish_message
from tests.support.polling import wait_until
from tests.support.releases.dumps import VERSIONS, load_release, read_tables
from tests.support.releases.verify import verify_deployment

MAX_MESSAGE_COUNT = 10_000


def test_backup_of_a_busy_relay_is_private_and_restores_every_accepted_message(
    new_deployment, fixture_agents, thread_pool
):
    original, restored = new_deployment(), new_deployment()
    notes = load_release(original, VERSIONS[-1], fixture_agents.addresses)
    relay = original.start_relay()
    SubscriptionClient(relay, "count", name="counts")
    stop_event, accepted_numbers = threading.Event(), []

    def publish_numbers():
        while not stop_event.wait(0.01) and (number := len(accepted_numbers)) < MAX_MESSAGE_COUNT:
            publish_message(relay, "count", number).assert_ok()
            accepted_numbers.append(number)

    publisher = thread_pool.submit(publish_numbers)
    try:
        wait_until(lambda: len(accepted_numbers) >= 5)
        count_before_backup = len(accepted_numbers)
        assert original.run_manage("backup", "backups/monday").stderr == ""
    finally:
        stop_event.set()
    publisher.result()
    (backup,) = (original.directory / "backups").iterdir()
    modes = {path.name: path.stat().st_mode & 0o777 for path in (backup, *backup.iterdir())}
    assert modes == {"monday": 0o700, "relay.sqlite3": 0o600, "secret_key": 0o600}

    with pytest.raises(CommandError, match="A relay or another program is running"):
        restore_backup(backup, original.data_directory)
    relay.stop(signal.SIGKILL)

    # The WAL of a deleted database must not be replayed into the restored one.
    restored.data_directory.mkdir()
    shutil.copy(original.data_directory / "relay.sqlite3-wal", restored.data_directory)
    with pytest.raises(CommandError, match="already contains relay data"):
        restore_backup(backup, original.data_directory)
    shutil.rmtree(original.data_directory)
    assert restored.run_manage("restore", backup).stderr == ""
    assert read_tables(restored.data_directory / "relay.sqlite3") == read_tables(backup / "relay.sqlite3")
    restored_relay = verify_deployment(restored, fixture_agents, notes)
    subscriber = SubscriptionClient(relay.with_relay(restored_relay), "count", name="counts")
    backlog = subscriber.get_backlog()
    assert backlog >= count_before_backup
    assert subscriber.drain_payloads() == list(range(backlog))
