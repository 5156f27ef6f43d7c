"""Agents and clients of the official A2A SDK, which is slow to import."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

import httpx
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, create_client
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

from tests.support.environment import make_unique_name
from tests.support.ports import reserve_port
from tests.support.stubs.asgi_server import AsgiServer


class CommandExecutor(AgentExecutor):
    """Treats the texts "reply", "wait", "ask" and "fail" as commands.

    Any other text completes a task whose artifact is the agent_id, the JSON-RPC method and the context's texts.
    """

    def __init__(self, agent_id):
        self._agent_id, self._texts_by_context = agent_id, defaultdict(list)

    async def execute(self, context, event_queue):
        text, context_texts = context.get_user_input(), self._texts_by_context[context.context_id]
        context_texts.append(text)
        if text == "reply":
            await event_queue.enqueue_event(new_text_message(self._agent_id, context_id=context.context_id))
            return
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.start_work()
        if text == "wait":
            await asyncio.Event().wait()
        elif text == "ask":
            await updater.requires_input(updater.new_agent_message([new_text_part("Which one?")]))
        elif text == "fail":
            await updater.failed()
        else:
            words = self._agent_id, context.call_context.state["method"], *context_texts
            await updater.add_artifact([new_text_part(" ".join(words))])
            await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class SdkA2aAgent:
    """An agent that accepts only text, and runs `CommandExecutor`."""

    def __init__(self, version, skill_id):
        port = reserve_port()  # no other server takes it after `stop`
        self.id, self.url = make_unique_name("agent"), f"http://127.0.0.1:{port}"
        interface = {"url": f"{self.url}/rpc", "protocol_binding": "JSONRPC", "protocol_version": version}
        card = types.AgentCard(
            name="Test agent",
            description="Runs commands",
            version="1",
            supported_interfaces=[interface],
            capabilities={"streaming": True},
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[{"id": skill_id, "name": "Commands", "description": "Runs commands", "tags": ["commands"]}],
        )
        handler = DefaultRequestHandler(CommandExecutor(self.id), InMemoryTaskStore(), card)
        routes = create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/rpc", None, version == "0.3")
        self.stop = AsgiServer(Starlette(routes=routes), port).kill


@asynccontextmanager
async def connect_client(api_client, capability, version, **config_options):
    """Yield an SDK client of the capability's interface for `version`."""
    headers = {"Authorization": f"Bearer {api_client.api_key}"}
    # verify=False skips loading the CA certificates, which plain HTTP does not use.
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False, verify=False) as http_client:
        card = await A2ACardResolver(http_client, f"{api_client.url}/a2a/{capability}").get_agent_card()
        (interface,) = [candidate for candidate in card.supported_interfaces if candidate.protocol_version == version]
        single_version_card = types.AgentCard(capabilities=card.capabilities, supported_interfaces=[interface])
        yield await create_client(single_version_card, ClientConfig(httpx_client=http_client, **config_options))


def start_message(client, text, **ids):
    """Return an async iterator over the responses to a message."""
    message = new_text_message(text, role=types.Role.ROLE_USER, **ids)
    return client.send_message(types.SendMessageRequest(message=message))


async def send_message(client, text, **ids):
    return [response async for response in start_message(client, text, **ids)]


async def create_task(client, text, **ids):
    return (await send_message(client, text, **ids))[0].task


def get_artifact_words(task):
    return task.artifacts[0].parts[0].text.split()
