from tests.support.client_library.client_fixtures import *  # noqa: F403
