"""A pool of scripted endpoints, dispatched by the state machine on a fake clock."""

from math import inf

import msgspec

from agent_reach.dispatch.machine.actions import Complete
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import EndpointInfo, Pool
from agent_reach.wire.policy import Policy
from benchmarks.support.simulator import Reply, Simulator

LATENCY_SECONDS = 0.01
SUCCESS = Reply(LATENCY_SECONDS)
SERVER_ERROR = Reply(LATENCY_SECONDS, Outcome.ERROR)
GATEWAY_ERROR = Reply(LATENCY_SECONDS, Outcome.ERROR, "unknown")
REJECTION = Reply(LATENCY_SECONDS, Outcome.REJECTED)
DECLINED = Reply(LATENCY_SECONDS, Outcome.ERROR, "no")
CONNECTION_REFUSED = Reply(0, Outcome.UNREACHABLE, "no")
HANG = Reply(inf)

BREAKER_DISABLED = {"circuit_breaker": {"consecutive_failures": 9999, "error_rate_threshold": 1}}


def build_throttled_reply(retry_after_seconds):
    return Reply(LATENCY_SECONDS, Outcome.THROTTLED, retry_after_seconds=retry_after_seconds)


def build_pool(name, policy=None, **fields):
    return Pool(name, policy=msgspec.convert(policy or {}, Policy), **fields)


def get_result(call):
    """Return the agent_id that served `call`, or its FailureCode."""
    (action,) = call.terminal_actions
    return action.attempt.agent_id if isinstance(action, Complete) else action.failure.code


def list_attempted_ids(call):
    return [attempt.agent_id for attempt in call.state.attempts]


class ScriptedPool:
    """`replies` maps each agent_id to its Reply, or to a function of the call and the attempt that returns one."""

    def __init__(self, agent_ids="", **pool_fields):
        self.simulator = Simulator(self._get_reply)
        self.clock = self.simulator.clock
        self.pool = build_pool("primary", **pool_fields)
        self.replies = {}
        for agent_id in agent_ids:
            self.add_endpoint(agent_id)

    def add_endpoint(self, agent_id, reply=SUCCESS, *, pool=None, versions=(), **fields):
        self.replies[agent_id] = reply
        member = self.simulator.add_endpoint(pool or self.pool, EndpointInfo(agent_id, **fields))
        member.versions = frozenset(versions)

    def update_endpoint(self, agent_id, **changes):
        host = self.simulator.hosts[agent_id]
        host.update_endpoint(msgspec.structs.replace(host.endpoint, **changes))
        self.simulator.environment.subsets.clear()

    def remove_endpoint(self, agent_id):
        del self.pool.members[agent_id]
        self.simulator.environment.subsets.clear()

    def get_breaker_status(self, agent_id):
        return self.simulator.hosts[agent_id].breakers["http"].status

    def start_call(self, deadline_seconds=120, **options):
        return self.simulator.start_call(self.pool, deadline_seconds, **options)

    def wait_for_calls(self, *calls):
        self.clock.run_while(lambda: not all(call.terminal_actions for call in calls))

    def run_call(self, deadline_seconds=120, **options):
        call = self.start_call(deadline_seconds, **options)
        self.wait_for_calls(call)
        return call

    def collect_results(self, call_count, **options):
        """Run `call_count` calls in sequence, and return the result of each."""
        return [get_result(self.run_call(**options)) for _ in range(call_count)]

    def advance_clock(self, seconds):
        self.clock.run_until(self.clock.now + seconds)

    def warm_up(self, *, stream=False):
        """Give each endpoint enough successful calls to have an attempt timeout."""
        replies, self.replies = self.replies, dict.fromkeys(self.replies, SUCCESS)
        self.collect_results(25 * len(self.pool.members), stream=stream)
        self.replies = replies

    def _get_reply(self, call, attempt):
        reply = self.replies[attempt.agent_id]
        return reply(call, attempt) if callable(reply) else reply
