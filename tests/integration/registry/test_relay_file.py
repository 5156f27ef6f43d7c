"""Applying relay.yaml."""

import json

import pytest

from agent_reach.wire import policy
from reach_common.errors import Problem
from registry import config, journal
from registry.actions.apply_config import apply_file
from registry.actions.capabilities import SchemaVersionSpec, define_capability, delete_capability, publish_version
from registry.actions.settings import replace_policy
from registry.models import Capability, Policy, Settings

EVERY_SECTION = """\
health_check: {interval_seconds: 10, unhealthy_after: 3}
log_sample_rate: 0.1
auto_discover_in_process: true
deny_networks: []
reach_policy:
  balancer: adaptive
  sticky_session: false
  schema_validation: enforced
  max_attempts: 3
  retry_backoff: {base_ms: 200, multiplier: 1.5}
  circuit_breaker: {error_rate_threshold: 0.3, min_request_count: 20, window_seconds: 60,
                    consecutive_failures: 5, open_state_seconds: 30}
  timeout: {deadline_ms: 120000, dynamic_enabled: true, base_timeout_ms: 2000, scale_by_p99: true}
channels:
  - {type: http, name: default-http, priority: 10, retries: 2, max_concurrency: 200}
  - {type: in_process, name: local-channel, priority: 5}
  - {type: mq, name: bridge-kafka, priority: 3, broker: "kafka://127.0.0.1:9092",
     topic_prefix: agent_reach, group_prefix: ig}
capabilities:
  - {name: retrieval, description: 查找段落, idempotent: true, aliases: [search]}
credentials:
  orders_token: {type: bearer, env: ORDERS_TOKEN}
tools: []
agents:
  - {name: order_agent, provides: [ordering], reaches: [retrieval], tools: [order_create],
     subscribes: [order.command.create], produces: [order.created]}
context: {summarizer: null}
"""


@pytest.fixture
def apply_text(db, tmp_path):
    def apply_text(text, **options):
        path = tmp_path / "relay.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return apply_file(path, **options)

    return apply_text


def get_effective_policy(name):
    return Policy.objects.get(capability__name=name).merge_over(Policy.load_relay_wide())


def test_documented_values_equal_the_defaults(apply_text):
    apply_text(EVERY_SECTION)
    settings = Settings.load_current()
    assert get_effective_policy("retrieval") == policy.Policy()
    assert settings.health_check == config.HealthCheckConfig()
    assert settings.log_sample_rate == config.Settings().log_sample_rate
    assert settings.agents[0].reaches == ("retrieval",)
    assert Capability.objects.get().alias_names == ["search"]


@pytest.mark.parametrize(
    "text",
    [
        EVERY_SECTION.encode("utf-8-sig"),
        EVERY_SECTION.encode("utf-16"),
        EVERY_SECTION.replace("\n", "\r\n"),
        EVERY_SECTION.replace("max_attempts: 3", 'max_attempts: "3"').replace("true", "True"),
        "---\n" + EVERY_SECTION.replace("tools: []\n", "tools:\n  # none yet\n") + "...\n",
    ],
    ids=["bom", "utf-16", "crlf", "quoted", "blank section"],
)
def test_encoding_and_formatting_do_not_change_the_values(apply_text, text):
    apply_text(EVERY_SECTION)
    assert apply_text(text).entries == []


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "reach_policy:\n"])
def test_empty_file_changes_nothing(apply_text, text):
    assert apply_text(text).entries == []


def test_json_file_keeps_surrogate_pairs(apply_text):
    apply_text(json.dumps({"capabilities": [{"name": "a", "description": "\N{GRINNING FACE}"}]}))
    assert Capability.objects.get().description == "\N{GRINNING FACE}"


def test_anchors_and_merge_keys_are_resolved(apply_text):
    apply_text(
        "capabilities:\n- &a {name: a, idempotent: &yes true}\n- {<<: *a, name: b}\n- {name: c, idempotent: *yes}"
    )
    assert Capability.objects.filter(idempotent=True).count() == 3


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("log_sample_rate: 1\nhelth_check:\n", "line 2: helth_check: is unknown. Did you mean health_check?"),
        (
            "reach_policy:\n  timeout:\n    deadline: 5",
            "line 3: reach_policy.timeout.deadline: is unknown. Did you mean",
        ),
        ("capabilities:\n- name: a\n- name: b\n  policy: {balancer: x}", "line 4: capabilities[1].policy.balancer"),
        ("capabilities:\n- name: a\n- name: a", "line 3: capabilities[1].name: a is listed twice"),
        ("capabilities:\n- {name: a, aliases: [x]}\n- {name: b, aliases: [x]}", "x already names the capability a"),
        ("capabilities:\n- {name: a, fallback: b}", "line 2: capabilities[0].fallback"),
        ("deny_networks:\n- 10.0.0.0/8\n- intranet", "line 3: deny_networks[1]: must be an address"),
        ("log_sample_rate: 10", "line 1: log_sample_rate: expected `float` <= 1.0"),
        ("log_sample_rate: .nan", "line 1: log_sample_rate"),
        ("log_sample_rate: 1\nlog_sample_rate: 0", "line 2: not valid YAML"),
        ("health_check:\n\tinterval_seconds: 1", "line 2: not valid YAML"),
        ("log_sample_rate: !!python/name:os.system", "YAML tag"),
        ("log_sample_rate: !!bool x", "not valid YAML"),
        ("{[{a: 1}]: 2}", "not valid YAML"),
        ("- a list", "expected `object`"),
        (b"# caf\xe9", "not valid YAML in UTF-8"),
        ("a: " + "[" * 5000, "not valid YAML"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "aliases expand to more than",
        ),
        ("#" * 2**20 + "\n", "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_reports_line_and_cause_and_changes_nothing(apply_text, text, expected_message):
    before = journal.get_latest_id()
    with pytest.raises(Problem) as raised:
        apply_text(text)
    assert expected_message in raised.value.detail
    assert journal.get_latest_id() == before
    assert not Capability.objects.exists()


def test_capability_policy_overrides_the_relay_wide_policy_by_field(apply_text):
    apply_text("""
        reach_policy: {max_attempts: 5, timeout: {deadline_ms: 9000, base_timeout_ms: 100}}
        capabilities: [{name: a, policy: {timeout: {deadline_ms: 50}}}]
    """)
    assert get_effective_policy("a") == policy.Policy(
        max_attempts=5, timeout=policy.TimeoutConfig(50, base_timeout_ms=100)
    )


@pytest.mark.parametrize(
    "make_change",
    [
        lambda: replace_policy(None, {"max_attempts": 2}, "user ann"),
        lambda: define_capability(config.CapabilitySpec("a", idempotent=False), "user ann"),
        lambda: delete_capability("a", "user ann"),
    ],
    ids=["policy", "capability", "deletion"],
)
def test_operator_cannot_change_what_the_file_sets(apply_text, make_change):
    apply_text("reach_policy: {max_attempts: 5}\ncapabilities: [{name: a, idempotent: true}]")
    with pytest.raises(Problem, match=r"is set by relay\.yaml") as raised:
        make_change()
    assert raised.value.code == "forbidden"


def test_operator_values_persist_beside_those_of_the_file(apply_text):
    apply_text("reach_policy: {max_attempts: 5}\ncapabilities: [{name: a, idempotent: true}]")
    replace_policy(None, {"balancer": "weighted"}, "user ann")
    define_capability(config.CapabilitySpec("a", description="Mine", aliases=["b"]), "user ann")
    apply_text("reach_policy: {max_attempts: 4}\ncapabilities: [{name: a, idempotent: true, aliases: [c]}]")
    assert get_effective_policy("a") == policy.Policy(balancer="weighted", max_attempts=4)
    assert Capability.objects.get().description == "Mine"
    assert Capability.objects.get().alias_names == ["b", "c"]


def test_value_removed_from_the_file_returns_to_its_default(apply_text):
    apply_text(
        "log_sample_rate: 1\ncapabilities: [{name: a, idempotent: true, aliases: [b], policy: {max_attempts: 9}}]"
    )
    apply_text("")
    capability = Capability.objects.get()
    assert capability.idempotent is False
    assert capability.alias_names == []
    assert get_effective_policy("a") == policy.Policy()
    assert Settings.load_current() == config.Settings()


def test_order_of_capabilities_does_not_matter_for_aliases_and_fallbacks(apply_text):
    apply_text("capabilities: [{name: a}, {name: b, aliases: [x]}]")
    apply_text("capabilities: [{name: a, aliases: [x], fallback: c}, {name: b}, {name: c}]")
    capability = Capability.objects.get(name="a")
    assert capability.alias_names == ["x"]
    assert capability.fallback.name == "c"


def test_default_version_may_precede_its_schema_but_not_change_to_an_unknown_one(apply_text):
    template = "capabilities: [{name: search, default_version: '%s'}]"
    apply_text(template % "2")
    publish_version("search", SchemaVersionSpec("1", {"type": "object"}), "user ann")
    apply_text(template % "2")
    with pytest.raises(Problem, match=r"capabilities\[0]\.default_version: version 3 has no schema"):
        apply_text(template % "3")
    assert Capability.objects.get().default_version == "2"
