from datetime import timedelta

from django.utils import timezone

from protocols.a2a import actions
from protocols.a2a.models import Affinity, ContextAffinity, TaskAffinity
from tests.support.protocols import a2a


def test_only_expired_affinities_are_pruned(db):
    margin = timedelta(hours=1)
    for name, age in (("expired", Affinity.RETENTION + margin), ("current", Affinity.RETENTION - margin)):
        fields = {"context_id": name, "has_context_alias": False, "used_at": timezone.now() - age}
        ContextAffinity.objects.create(**fields)
        TaskAffinity.objects.create(task_id=name, changed_at=timezone.now(), **fields)
    actions.prune_affinities()
    assert ContextAffinity.objects.get().context_id == "current"
    assert TaskAffinity.objects.get().task_id == "current"


def test_only_the_oldest_tasks_of_a_non_admin_over_quota_are_evicted(deployment, new_a2a_agent):
    admin = deployment.start_relay(config="quotas: {a2a_tasks: 2}")
    admin.register(new_a2a_agent(), capability := admin.create_capability(), protocol="a2a")
    within_quota, over_quota = (admin.create_api_key(reaches=[capability]) for _ in range(2))
    task_ids = {
        client: [a2a.create_task(client, capability)["id"] for _ in range(task_count)]
        for client, task_count in ((within_quota, 2), (over_quota, 4), (admin, 3))
    }

    deployment.run_task("protocols.a2a.tasks.prune")

    del task_ids[over_quota][:2]
    for client, expected_ids in task_ids.items():
        assert {task["id"] for task in a2a.list_tasks(client, capability)} == set(expected_ids)
    assert ContextAffinity.objects.filter(owner=over_quota.name).count() == 2
