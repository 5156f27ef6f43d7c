from django.contrib.auth.models import Group

from tests.support.releases.dumps import load_release


def test_group_keeps_call_log_permission_when_its_model_is_renamed(empty_deployment):
    load_release(empty_deployment)
    empty_deployment.execute_sql("INSERT INTO auth_group (id, name) VALUES (100, 'Auditors')")
    empty_deployment.execute_sql(
        "INSERT INTO auth_group_permissions (group_id, permission_id) "
        "SELECT 100, id FROM auth_permission WHERE codename = 'view_loggedcall'"
    )
    empty_deployment.start_relay()
    permissions = Group.objects.get(name="Auditors").permissions
    assert list(permissions.values_list("content_type__model", "codename")) == [("calllogentry", "view_calllogentry")]
