from tests.support.protocols.protocol_fixtures import *  # noqa: F403
