"""The relay's lazy loading of the tokenizer, and the example summarizer as a process."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.clients.contexts import ContextClient, generate_turns
from tests.support.environment import REPOSITORY_ROOT, get_clean_environment
from tests.support.polling import wait_until

SUMMARIZER_CONFIG = "context: {summarizer: summarize_context}\ncapabilities: [{name: summarize_context}]"


def test_tokenizer_is_loaded_on_first_use(deployment):
    relay = deployment.start_relay()
    memory_maps = Path(f"/proc/{relay.process.pid}/maps")
    assert "splintr" not in memory_maps.read_text()
    ContextClient(relay).append_messages(*generate_turns(2)).assert_ok()
    assert "splintr" in memory_maps.read_text()


def test_example_summarizer_calls_openai_compatible_server(deployment, new_agent):
    relay = deployment.start_relay(config=SUMMARIZER_CONFIG)
    completion = {"choices": [{"message": {"role": "assistant", "content": "They agreed."}}]}
    model_server = new_agent(path="/v1/chat/completions", body=json.dumps(completion).encode())
    environment = get_clean_environment() | {
        "AGENT_REACH_URL": relay.url,
        "AGENT_REACH_KEY": relay.api_key,
        "OPENAI_BASE_URL": f"{model_server.origin}/v1",
        "OPENAI_MODEL": "small",
        "OPENAI_API_KEY": "model-api-key",
    }
    context = ContextClient(relay.create_api_key())
    with subprocess.Popen([sys.executable, REPOSITORY_ROOT / "examples/summarizer.py"], env=environment) as summarizer:
        try:
            wait_until(lambda: relay.get("/api/endpoints")["count"], timeout=60)
            context.append_messages(*generate_turns(45)).assert_ok()
            wait_until(lambda: context.get_window(1000)["messages"][0]["content"].endswith("]\nThey agreed."))
        finally:
            summarizer.terminate()
    request_body = json.loads(model_server.calls[0].body)
    assert model_server.calls[0].headers["Authorization"] == "Bearer model-api-key"
    assert request_body["model"] == "small"
    assert "user: turn-0 word" in request_body["messages"][1]["content"]
