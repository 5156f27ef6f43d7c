"""In any sequence of decisions and alias changes, each changes the routing only of the endpoints that it names."""

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from agent_reach.wire.types import Registration
from reach_common.errors import Problem
from registry import journal
from registry.actions import capability_requests
from registry.actions.capabilities import define_capability, get_capability
from registry.actions.capability_requests import ApproveRequest, MergeRequest, RejectRequest
from registry.actions.endpoints import register_endpoint
from registry.actions.keys import ApiKeySpec, create_api_key
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.config import CapabilitySpec
from registry.models import EndpointCapability
from tests.support.clients.capability_requests import UNUSED_URL

ACTOR = "user ann"
TAGS = ["ocr", "scan", "read"]  # only the first is in the capability catalog at the start
KEY_NAMES = ["production", "lab"]
OPERATIONS = ["approve", "merge", "merge", "reject", "reject", "add_alias", "remove_alias"]
GRANTS = st.lists(st.sampled_from([*TAGS, "*"]), max_size=1)
STEPS = st.lists(st.tuples(*map(st.sampled_from, (OPERATIONS, TAGS, KEY_NAMES, TAGS))), min_size=3, max_size=8)


def register_endpoints():
    """Register one endpoint for each API key name and tag."""
    for key_name in KEY_NAMES:
        caller = Caller(key_name, "agent", Grants())
        for tag in TAGS:
            register_endpoint(Registration(f"{key_name}-{tag}", [tag], url=UNUSED_URL), caller)


def get_routing():
    """Return the name of the capability that each endpoint serves, or None, by API key name and tag."""
    rows = EndpointCapability.objects.values_list("endpoint__owner", "tag", "capability__name")
    return {(key_name, tag): capability_name for key_name, tag, capability_name in rows}


def run_operation(operation, tag, key_name, target):
    """Return the capability that `tag` was approved for or merged into, or None after a rejection."""
    if operation == "approve":
        return capability_requests.approve_request(tag, ApproveRequest([key_name]), ACTOR)
    if operation == "merge":
        return capability_requests.merge_request(tag, MergeRequest(target, [key_name]), ACTOR)
    if operation == "reject":
        return capability_requests.reject_request(tag, RejectRequest("Refused", [key_name]), ACTOR)
    capability = get_capability(target if operation == "add_alias" else tag)
    aliases = {*capability.alias_names, tag} if operation == "add_alias" else set(capability.alias_names) - {tag}
    return define_capability(CapabilitySpec(capability.name, aliases=sorted(aliases)), ACTOR)


def assert_step_is_scoped(operation, tag, key_name, target):
    previous_routing = get_routing()
    try:
        capability, error_status = run_operation(operation, tag, key_name, target), None
    except Problem as problem:
        capability, error_status = None, problem.status
    routing = get_routing()
    changed_pairs = {pair for pair in routing if routing[pair] != previous_routing[pair]}
    if error_status:
        assert error_status in (400, 404)
        assert changed_pairs == set()
    elif operation.endswith("alias"):
        assert changed_pairs <= {(name, tag) for name in KEY_NAMES}
    else:
        assert changed_pairs <= {(key_name, tag)}
        assert routing[key_name, tag] == (None if operation == "reject" else capability.name)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])  # each example is rolled back
@given(grants=st.tuples(GRANTS, GRANTS), steps=STEPS)
@example(grants=(["scan"], []), steps=[("merge", "scan", "lab", "ocr"), ("remove_alias", "scan", "production", "ocr")])
@example(
    grants=([], []),
    steps=[
        ("approve", "ocr", "production", "ocr"),
        ("merge", "scan", "lab", "ocr"),
        ("reject", "ocr", "production", "ocr"),
    ],
)
def test_no_decision_changes_the_routing_of_an_unrelated_endpoint(db, grants, steps):
    with journal.dry_run_transaction():
        define_capability(CapabilitySpec(TAGS[0]), ACTOR)
        for key_name, patterns in zip(KEY_NAMES, grants, strict=True):
            create_api_key(ApiKeySpec(key_name, provides=tuple(patterns)), ACTOR)
        register_endpoints()
        for step in steps:
            assert_step_is_scoped(*step)
        routing = get_routing()
        assert len(routing) == len(KEY_NAMES) * len(TAGS)
        register_endpoints()  # re-evaluates every tag, which would expose a delayed effect
        assert get_routing() == routing
