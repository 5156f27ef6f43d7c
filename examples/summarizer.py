"""A context summarizer that calls any OpenAI-compatible server. See docs/context.md.

Set OPENAI_BASE_URL and OPENAI_MODEL, and OPENAI_API_KEY if the server requires one.
"""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen

from agent_reach import AgentEndpoint, register

BASE_URL, MODEL, API_KEY = (os.environ.get(f"OPENAI_{name}", "") for name in ("BASE_URL", "MODEL", "API_KEY"))
if not (BASE_URL and MODEL):
    sys.exit("Set OPENAI_BASE_URL, as http://127.0.0.1:8080/v1, and OPENAI_MODEL.")


def summarize(payload: dict[str, Any]) -> dict[str, str]:
    prompt = f"<conversation>\n{payload['text']}\n</conversation>\n\nWhat are the main points, in a few sentences?"
    request_body = {
        "model": MODEL,
        "max_completion_tokens": 2 * payload["max_tokens"],
        "messages": [{"role": "system", "content": payload["instructions"]}, {"role": "user", "content": prompt}],
    }
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {API_KEY}"} if API_KEY else {})
    request = Request(f"{BASE_URL.rstrip('/')}/chat/completions", json.dumps(request_body).encode(), headers)
    with urlopen(request, timeout=120) as response:
        choice = json.load(response)["choices"][0]
    if choice.get("finish_reason") == "length":  # a truncated summary would replace turns that it omits
        raise RuntimeError(f"{MODEL} was cut off before it had finished its summary")
    return {"summary": choice["message"]["content"]}


register(AgentEndpoint(capabilities=["summarize_context"]), handler=summarize).serve_forever()
