"""No route of the console or admin runs twice for one submission."""

from tests.support.clients.page_client import PageClient, create_user
from tests.support.routes.resources import build_path, create_resources, iter_admin_model_paths, list_routes
from tests.support.routes.route_rules import ADMIN_SITE_PATHS, PUBLIC_PAGES

REJECTION_STATUSES = (403, 404, 405)


def test_no_route_runs_a_duplicate_post(deployment):
    relay = deployment.start_relay(config="log_sample_rate: 1")
    username = create_user(deployment, "Operators")
    deployment.execute_sql("UPDATE auth_user SET is_superuser = true WHERE username = ?", username)
    pages = PageClient(relay).log_in(username)
    token = pages.open_form("/keys/new/").fields["csrfmiddlewaretoken"]
    with create_resources(deployment, relay) as resources:
        paths = {build_path(route, resources) for route in list_routes().console - PUBLIC_PAGES}
        paths |= {*iter_admin_model_paths(deployment, resources), *filter(None, ADMIN_SITE_PATHS.values())}
        # Deletions come last, so that the other routes find their rows.
        paths = sorted(paths, key=lambda path: (path.endswith(("/delete/", "/revoke/", "/remove/")), path))

        first_statuses = {path: pages.post(path, csrfmiddlewaretoken=token).status for path in paths}
        accepted_paths = [path for path, status in first_statuses.items() if status not in REJECTION_STATUSES]
        assert len(accepted_paths) > len(paths) * 0.75, first_statuses
        # With no stored response to replay, only a view that runs again can return anything but 409.
        deployment.execute_sql("UPDATE console_formsubmission SET response_expires_at = NULL")
        second_statuses = {path: pages.post(path, csrfmiddlewaretoken=token).status for path in accepted_paths}
        assert second_statuses == dict.fromkeys(accepted_paths, 409)
