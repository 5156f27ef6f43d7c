"""An adapter that is written as docs/adapters.md describes."""

from toolbox.adapters import adapter_classes
from toolbox.adapters.background import Once, Threads
from toolbox.adapters.base import Adapter
from toolbox.json_codec import encode_result
from toolbox.specs import ToolSpec


class GreetingSpec(ToolSpec, frozen=True, kw_only=True):
    greeting: str


class GreetingAdapter(Adapter):
    Spec = GreetingSpec

    def __init__(self, spec, input_schema):
        super().__init__(spec, input_schema)
        self._threads = Threads()
        self._greeting = Once("loading the greeting", lambda _: self._threads.run(str.title, spec.greeting))

    async def send(self, prepared, tool_attempt):
        return encode_result(f"{await self._greeting.get(tool_attempt)}, {prepared['name']}")

    async def close(self):
        self._threads.close()


def test_listed_adapter_serves_its_protocol(deployment, monkeypatch):
    monkeypatch.setitem(adapter_classes, "greeting", GreetingAdapter)
    relay = deployment.start_relay()
    values = {"greeting": "hello", "input_schema": {"name": "string"}}
    tool = relay.create_tool(protocol="greeting", endpoint="http://127.0.0.1:1/", **values)
    assert relay.call_tool(tool, {"name": "Ann"}).assert_ok()["result"] == "Hello, Ann"
    relay.stop()
