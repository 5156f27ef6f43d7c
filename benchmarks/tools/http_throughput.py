"""Measures calls per second of an HTTP tool with both schemas and an output filter, against `/api/reach`."""

import argparse
import json
import time
from statistics import median

from benchmarks.support.harness import BenchmarkHarness, Target
from benchmarks.support.payloads import TOOL_SCHEMAS, build_payload
from benchmarks.support.wrk import CONNECTION_COUNT, run_wrk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--bytes", type=int, default=1000, help="of the arguments")
    options = parser.parse_args()
    arguments = {"user_id": "u-1", "limit": 10, **build_payload(options.bytes)}

    with BenchmarkHarness() as harness:
        upstream_port, relay = harness.start_stub("http_agent"), harness.start_relay()
        plain_target = relay.create_pool("benchmark", [upstream_port])
        relay.send_json("PUT", "/api/credentials/token", {"type": "bearer", "secret": "a-token-of-the-usual-length"})
        api_key = relay.post_json("/api/keys", name="user", tools=["*"])["key"]
        cases = {"`/api/reach`": (plain_target, plain_target.encode_body(arguments))}
        for label, fields, extra_arguments in (
            ("A tool, with a filter on a top-level field", {"output_filter": ["passages"]}, {}),
            ("With a filter within each of 10 items", {"output_filter": ["passages.text"]}, {}),
            ("The same, with a credential", {"output_filter": ["passages.text"], "auth": "token"}, {}),
            (
                'The same, with `"10"` to convert',
                {"output_filter": ["passages.text"], "auth": "token"},
                {"limit": "10"},
            ),
        ):
            name, endpoint = f"tool_{len(cases)}", f"http://127.0.0.1:{upstream_port}/users/{{user_id}}/search"
            relay.post_json("/api/tools", name=name, endpoint=endpoint, **TOOL_SCHEMAS, **fields)
            body = json.dumps({"arguments": arguments | extra_arguments}).encode()
            cases[label] = Target(f"{relay.url}/api/tools/{name}/call", api_key), body
        time.sleep(2)  # for Celery to start
        rounds = [
            [run_wrk(harness, target, body, CONNECTION_COUNT, options.seconds).rate for target, body in cases.values()]
            for _ in range(options.rounds)
        ]
    print("| | Calls/s | Relative to `/api/reach` |\n|---|--:|--:|")
    for index, label in enumerate(cases):
        rate, ratio = median(rates[index] for rates in rounds), median(rates[index] / rates[0] for rates in rounds)
        print(f"| {label} | {rate:,.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
