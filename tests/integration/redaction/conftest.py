from tests.support.protocol_fixtures import *  # noqa: F403
