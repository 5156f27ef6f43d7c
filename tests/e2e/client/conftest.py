from tests.support.client_fixtures import *  # noqa: F403
