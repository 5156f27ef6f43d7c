"""Registers and probes A2A agents. Both fetch the agent's card."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from uuid import uuid4

import msgspec
from yarl import URL

from agent_reach.wire.sse import BodyTooLargeError
from agent_reach.wire.types import Registration, RegistrationStatus
from protocols import jsonrpc
from protocols.a2a import actions, wire
from protocols.a2a.card_parser import ParsedAgentCard, parse_card
from protocols.a2a.client.rpc import add_tenant, build_headers
from protocols.a2a.wire import Operation
from protocols.probe_writer import ProbeWriter
from reach_common import crypto, validation
from reach_common.errors import ValidationError
from reach_common.http import ssrf
from reach_common.redaction import redact_secrets
from reach_common.secret_forms import collect_endpoint_secrets
from registry.auth.key_cache import Caller
from registry.models import Endpoint
from routing.transports.http_client import ConnectError, HttpClient, ProtocolError
from routing.upstream_protocols import registration_executor

DISCOVERY_TIMEOUT_SECONDS = 10
MAX_CARD_BYTES = 256 * 1024
MAX_SKILLS = 100


class AgentCardError(Exception):
    """The card is unavailable or invalid. `status` is the HTTP status, if that was the cause."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class A2aUpstream:
    """The `UpstreamProtocol` for A2A agents."""

    def __init__(self, probe_writer: ProbeWriter) -> None:
        self._probe_writer = probe_writer

    async def register_endpoint(
        self, registration: Registration, caller: Caller, denied_networks: Sequence[ssrf.Network]
    ) -> RegistrationStatus:
        resolved_registration, card = await discover_agent(registration, denied_networks)
        return await registration_executor.run_write(actions.register_agent, resolved_registration, card, caller)

    async def probe_endpoint(self, endpoint: Endpoint, http_client: HttpClient) -> str | None:
        """Return the reason that `endpoint` is unhealthy, or None. Also schedule an update of its stored card."""
        token = crypto.decrypt_secret(endpoint.encrypted_token)
        try:
            card = await _fetch_card(endpoint.health_check_url, token, http_client)
        except AgentCardError as error:
            return f"the agent card {error}"
        # The endpoint's token may be sent only to the origin that its owner registered.
        is_denied = ssrf.get_url_rejection_reason(card.url, http_client.denied_networks)
        if is_denied or URL(card.url).origin() != URL(endpoint.url).origin():
            return "the agent card's URL now has a different or denied origin; register the agent again"
        self._probe_writer.submit_write(endpoint.agent_id, partial(actions.update_card, endpoint, card))
        return await _probe_rpc_interface(card, token, http_client)


async def discover_agent(
    registration: Registration, denied_networks: Sequence[ssrf.Network]
) -> tuple[Registration, ParsedAgentCard]:
    """Fetch the agent's card. Return `registration` completed with the card's URLs and tags, and the parsed card."""
    if registration.health_check_url:
        raise ValidationError("health_check_url", "must be omitted: the relay probes an A2A agent over A2A.")
    assert registration.url
    if rejection_reason := ssrf.get_url_rejection_reason(registration.url, denied_networks):
        raise ValidationError("url", f"{rejection_reason}.")
    http_client = HttpClient(denied_networks)
    try:
        card_url, card = await _find_card(URL(registration.url), registration.auth_token, http_client)
    except ValidationError as error:
        secrets = collect_endpoint_secrets(registration.auth_token, registration.url)
        raise ValidationError(error.field, redact_secrets(error.message, secrets)) from None
    finally:
        await http_client.close()
    tags = registration.capabilities or _derive_capability_tags(card)
    resolved_registration = msgspec.structs.replace(
        registration, url=card.url, health_check_url=card_url, capabilities=tags
    )
    return resolved_registration, card


async def _find_card(registered_url: URL, token: str | None, http_client: HttpClient) -> tuple[str, ParsedAgentCard]:
    """Return the card's URL and the card.

    A `registered_url` that ends in `.json` is the card itself. Otherwise try the well-known path under that URL, then
    under its origin.
    """
    candidate_urls = [str(registered_url)]
    if not registered_url.path.endswith(".json"):
        base_urls = registered_url, registered_url.origin()
        candidate_urls = list(dict.fromkeys(str(base_url / wire.CARD_PATH) for base_url in base_urls))
    try:
        async with asyncio.timeout(DISCOVERY_TIMEOUT_SECONDS):
            for card_url in candidate_urls[:-1]:
                try:
                    return card_url, await _fetch_card(card_url, token, http_client)
                except AgentCardError as error:
                    if error.status not in (404, 405):
                        raise
            card_url = candidate_urls[-1]
            return card_url, await _fetch_card(card_url, token, http_client)
    except TimeoutError:
        message = f"fetching the agent card at {card_url} timed out after {DISCOVERY_TIMEOUT_SECONDS} s."
        raise ValidationError("url", message) from None
    except (ConnectError, ProtocolError) as error:
        raise ValidationError("url", f"fetching the agent card at {card_url} failed: {error}.") from None
    except AgentCardError as error:
        raise ValidationError("url", f"the agent card at {card_url} {error}.") from None


async def _fetch_card(url: str, token: str | None, http_client: HttpClient) -> ParsedAgentCard:
    connection = await http_client.connect(url, DISCOVERY_TIMEOUT_SECONDS)
    try:
        response = await connection.send("GET", build_headers("1.0", token))
        if response.status != 200:
            hint = "; check auth_token" if response.status in (401, 403) else ""
            raise AgentCardError(f"could not be fetched: returned HTTP {response.status}{hint}", response.status)
        card = parse_card(await response.read(MAX_CARD_BYTES))
        validation.reject_nul_characters(msgspec.to_builtins(card))
    except BodyTooLargeError:
        raise AgentCardError(f"exceeds {MAX_CARD_BYTES // 1024} KiB") from None
    except ValidationError as error:
        raise AgentCardError(f"is invalid ({error.detail})") from None
    finally:
        connection.close()
    return card.redact_text(collect_endpoint_secrets(token, url))


async def _probe_rpc_interface(card: ParsedAgentCard, token: str | None, http_client: HttpClient) -> str | None:
    """Request a nonexistent task, and return the reason for a failure, or None.

    Fetching the card is not a sufficient check: another server may serve it, and without authentication.
    """
    version = card.select_version()
    params = add_tenant({"id": f"health-check-{uuid4()}"}, card.interfaces[version])
    connection = await http_client.connect(card.url, DISCOVERY_TIMEOUT_SECONDS)
    try:
        body = jsonrpc.encode_request(Operation.GET.get_method_name(version), params, 1)
        response = await connection.send("POST", build_headers(version, token), body)
        if response.status not in (200, 400, 404):
            return f"the JSON-RPC probe returned HTTP {response.status}"
        async with aclosing(jsonrpc.iter_messages(response)) as messages:
            message = await anext(messages, None)
    except (jsonrpc.MalformedResponse, BodyTooLargeError):
        message = None
    finally:
        connection.close()
    if message is None:
        return f"the JSON-RPC probe returned HTTP {response.status} without a JSON-RPC body"
    if message.error and message.error.code == wire.VERSION_NOT_SUPPORTED:
        return f"the agent does not support A2A {version}, which its card lists"
    return None


def _derive_capability_tags(card: ParsedAgentCard) -> list[str]:
    tags = list(dict.fromkeys(skill.capability_tag for skill in card.skills))
    if not 0 < len(tags) <= MAX_SKILLS:
        message = f"is required unless the agent card lists 1 to {MAX_SKILLS} skills. It lists {len(tags)} skills."
        raise ValidationError("capabilities", message)
    if untagged_skill_ids := [skill.id for skill in card.skills if not skill.capability_tag]:
        message = f"is required, because no tag can be derived from the skill {untagged_skill_ids[0][:100]}."
        raise ValidationError("capabilities", message)
    return tags
