"""Schemathesis hooks that rewrite most generated requests to refer to existing resources, and log each response."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import schemathesis  # type: ignore[import-not-found]

from benchmarks.fuzz.fixtures import FuzzConfig, FuzzFixtures

REWRITE_PROBABILITY = 0.8  # other requests are sent as generated
MAX_WAIT_MS = 20
TOOL_FIELDS = ["name", "description", "endpoint", "auth", "input_schema", "output_schema", "output_filter", "policy"]
TOOL_FIELDS += ["idempotent", "fallback", "max_concurrency", "rate_per_second", "protocol", "method", "parameters"]
TOOL_FIELDS += ["headers", "operation", "statement", "max_rows", "wsdl", "descriptor_set"]

fixtures = FuzzFixtures(FuzzConfig(*json.loads(os.environ["FUZZ_CONFIG"])))
response_log = Path("responses.tsv").open("w", buffering=1)  # noqa: SIM115


def before_call(context: Any, case: Any, kwargs: Any) -> None:
    path, body = case.operation.path.removeprefix("/api/"), case.body
    random = Random(repr((path, case.path_parameters, case.query, case.headers, body)))
    if random.random() < REWRITE_PROBABILITY and case.method.upper() == case.operation.method.upper():
        case.path_parameters = {name: _get_path_value(path, name, random) for name in case.path_parameters or ()}
        for name in {"Reach-Attempts", "Reach-Hops", "Reach-Timeout-Ms"} & set(case.headers or ()):
            case.headers[name] = random.choice(["5000" if name.endswith("Ms") else "1"] * 4 + ["0", "999999999"])
        if isinstance(body, dict):
            case.body = _rewrite_body(path, body, random)
    if path == "keys/{key_id}" and str(case.path_parameters.get("key_id")).lstrip("0") in fixtures.protected_key_ids:
        case.path_parameters["key_id"] = fixtures.create_api_key()
    if isinstance(case.body, dict):
        case.body = _replace_sqlite_path(_cap_wait_time(path, case.body))


def after_call(context: Any, case: Any, response: Any) -> None:
    is_problem = response.headers.get("content-type") == ["application/problem+json"] and response.content
    code = response.json()["code"] if is_problem else ""
    print(case.operation.label, response.status_code, code, sep="\t", file=response_log)
    if case.method.upper() != "GET" and response.status_code not in (400, 401, 404, 405):
        _get_fixture.cache_clear()
    if case.operation.label == "PUT /api/policy":
        fixtures.send_request("PUT", "policy")  # resets the policy, which might now have a 1 ms deadline


@cache
def _get_fixture(factory: Callable[..., Any], *arguments: object) -> Any:
    """Return `factory(*arguments)`, cached until a request may have changed the relay's state."""
    return factory(*arguments)


def _get_path_value(path: str, parameter: str, random: Random) -> Any:
    """Return a value for the path parameter `parameter` that identifies an existing resource."""
    resource, is_approval_action = path.partition("/")[0], path.endswith(("/approve", "/merge", "/reject"))
    if resource == "tools" and not is_approval_action:
        return _get_fixture(fixtures.create_tool, random.randrange(len(fixtures.tool_definitions)))
    factories: dict[str, Callable[[], str | int]] = {
        "capabilities": fixtures.create_pending_capability if is_approval_action else fixtures.create_capability,
        "contexts": fixtures.create_context,
        "credentials": fixtures.create_credential,
        "dead-letters": fixtures.create_dead_letter,
        "endpoints": fixtures.register_endpoint,
        "keys": fixtures.create_api_key,
        "subscriptions": fixtures.create_subscription,
        "tools": fixtures.create_pending_tool,
    }
    return "goal" if parameter == "key" else 0 if parameter == "position" else _get_fixture(factories[resource])


def _rewrite_body(path: str, body: dict[str, Any], random: Random) -> dict[str, Any]:
    """Return `body` with most references replaced by valid ones.

    The schema types a tool and a policy only as `object`, so their generated values are moved into known fields.
    """

    def override_fields(**valid_fields: Any) -> dict[str, Any]:
        return body | {
            name: value
            for name, value in valid_fields.items()
            if name in body and random.random() < REWRITE_PROBABILITY
        }

    values, agent_url = list(body.values())[:2], fixtures.config.agent_url
    match path.split("/"):
        case ["reach"]:
            _get_fixture(fixtures.register_endpoint)
            return override_fields(capability="echo", schema_version="1", channels=None, require=None)
        case ["register"]:
            valid_fields = override_fields(
                health_check_url=agent_url, protocol="http", schema_versions=[], supported_channels=["http"]
            )
            return (
                {"capabilities": ["echo"]}
                | valid_fields
                | ({"url": agent_url} if random.random() < REWRITE_PROBABILITY else {})
            )
        case ["endpoints", _, "heartbeat"]:
            key_digest = hashlib.sha256(fixtures.config.admin_api_key.encode()).hexdigest()
            return override_fields(
                instance_id=None, callers=[key_digest], batch=_attribute_to_echo(body.get("batch"), key_digest)
            )
        case ["capabilities"]:
            policy = body.get("policy")
            policy = _build_policy(list(policy.values())[:1], random) if isinstance(policy, dict) else policy
            return override_fields(fallback=None, default_version=None, policy=policy)
        case ["capabilities", _, "approve" | "merge" | "reject"]:
            return override_fields(keys=["asker"], into=_get_fixture(fixtures.create_capability, "echo"))
        case ["policy"]:
            return _build_policy(values, random)
        case ["credentials", _]:
            generated_fields = {name: body[name] for name in body if random.random() > REWRITE_PROBABILITY}
            return {"type": "bearer", "secret": "a-token"} | generated_fields
        case ["tools"]:
            _get_fixture(fixtures.create_credential, "token")
            values = values[: random.randrange(3)]
            return random.choice(fixtures.tool_definitions) | {random.choice(TOOL_FIELDS): value for value in values}
        case ["tools", "import"]:
            return _build_import_body(override_fields(auth=None, base_url=agent_url), random)
        case ["tools", _]:
            return {random.choice(TOOL_FIELDS): value for value in values}
        case ["tools", _, "call"]:
            return override_fields(arguments={"id": random.choice([1, body.get("arguments")])})
        case ["tools", _, "approve" | "reject"]:
            return override_fields(id=None)
        case ["requests"]:
            completed_request: dict[str, Any] = _get_fixture(fixtures.create_completed_request)
            return override_fields(sequence=None, parent=None, reply_to=None, key=None, origin=None) | completed_request
        case ["subscriptions", _, "ack" | "nack" | "extend"]:
            return override_fields(receipts=_get_fixture(fixtures.pull_receipts))
        case ["dead-letters", _]:
            return override_fields(ids=[_get_fixture(fixtures.create_dead_letter)], topic=None, owner=None)
        case ["contexts", _, "state", _]:
            return override_fields(if_version=None)
        case ["contexts", _, "messages"]:
            messages = [{"role": "user", "content": json.dumps(body, default=repr)}]
            return random.choice([body, {"messages": messages}])
        case ["contexts", _, "sharing"]:
            return override_fields(keys=["asker"])
    return body


def _attribute_to_echo(value: Any, caller: str) -> Any:
    """Set every `caller` and `capability` in `value` to valid ones.

    The relay ignores a heartbeat's outcomes for unknown ones.
    """
    if isinstance(value, list):
        return [_attribute_to_echo(item, caller) for item in value]
    if not isinstance(value, dict):
        return value
    valid_fields = {"caller": caller, "capability": "echo"}
    return {name: valid_fields.get(name) or _attribute_to_echo(item, caller) for name, item in value.items()}


def _build_policy(values: list[Any], random: Random) -> dict[str, Any]:
    def nest_at_random_field(value: Any, template: Any) -> Any:
        if not isinstance(template, dict) or not template:
            return value
        name = random.choice(list(template))
        return {name: nest_at_random_field(value, template[name])}

    return {
        name: part for value in values for name, part in nest_at_random_field(value, fixtures.default_policy).items()
    }


def _build_import_body(body: dict[str, Any], random: Random) -> dict[str, Any]:
    """Embed the generated text in an OpenAPI document, since it is never a valid document itself."""
    text = body.get("openapi") or body.get("yaml")
    field_name = random.choice(["operationId", "summary", "parameters", "requestBody", "responses", "servers"])
    operation = {"operationId": "imported", "responses": {"200": {"description": "Done"}}, field_name: text}
    document = {
        "openapi": "3.1.0",
        "servers": [{"url": fixtures.config.agent_url}],
        "paths": {"/a": {"post": operation}},
    }
    return body | {"openapi": json.dumps(document), "yaml": None}


def _cap_wait_time(path: str, body: dict[str, Any]) -> dict[str, Any]:
    name, default = ("timeout_ms", 30_000) if path == "requests" else ("wait_ms", 0)
    wait_ms = body.get(name, default)
    return body | {name: MAX_WAIT_MS} if isinstance(wait_ms, int) and MAX_WAIT_MS < wait_ms <= 3_600_000 else body


def _replace_sqlite_path(body: dict[str, Any]) -> dict[str, Any]:
    return body | {"endpoint": fixtures.config.database_url} if "sqlite:" in str(body.get("endpoint")) else body


schemathesis.hook(before_call)
schemathesis.hook(after_call)
