"""The relay's Dispatcher with its real limiters and driver, but scripted endpoints and no database.

Use it in virtual time.
"""

import asyncio
import time
from dataclasses import dataclass, field
from random import Random
from unittest.mock import Mock

import msgspec

from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import EndpointInfo, Host, PoolMember
from agent_reach.drivers.async_driver import AsyncDriver
from reach_common.errors import Problem
from registry.auth.grants import ALL_GRANTS
from registry.auth.key_cache import ApiKeyCache, Caller
from registry.auth.revocation import AccessEnforcer
from registry.config import Settings
from routing.call import create_call
from routing.dispatcher import Dispatcher
from routing.limits.admission import LimiterAdmission
from routing.limits.load_shedding import LoadShedder
from routing.limits.registry import LimiterRegistry
from routing.pipeline.route_source import TableRouteSource
from routing.table import RoutingTable
from routing.transports.registry import TransportRegistry
from routing.validation import CallValidator
from tests.support.stubs.scripted_pool import SUCCESS, build_pool


@dataclass
class ScriptedTransport:
    """Answers each attempt with `reply`, or raises `error` after the reply's delay."""

    reply: object = SUCCESS
    error: Exception | None = None
    start_times: list = field(default_factory=list)
    tasks: list = field(default_factory=list)
    in_flight_count: int = 0
    max_in_flight_count: int = 0

    async def send(self, call, member, attempt):
        reply = self.reply
        self.start_times.append(time.monotonic())
        self.tasks.append(asyncio.current_task())
        self.in_flight_count += 1
        self.max_in_flight_count = max(self.max_in_flight_count, self.in_flight_count)
        try:
            if reply.delivered != "no" and not self.error:
                attempt.mark_sent()
            if reply.first_event_seconds is not None:
                await asyncio.sleep(reply.first_event_seconds)
                if not attempt.begin_stream():
                    return
            await asyncio.sleep(min(reply.seconds, 1e6) - (reply.first_event_seconds or 0))
        finally:
            self.in_flight_count -= 1
        if self.error:
            raise self.error
        attempt.outcome = reply.outcome
        if reply.delivered == "yes":
            attempt.mark_acknowledged()
        if reply.outcome is Outcome.THROTTLED:
            attempt.upstream_status, attempt.retry_after_seconds = 429, reply.retry_after_seconds


class ScriptedDispatcher:
    def __init__(self, **settings):
        self.table, api_keys = RoutingTable(TransportRegistry()), ApiKeyCache()
        self.table.apply_settings(msgspec.convert(settings, Settings))
        self.limiters, self.load_shedder = LimiterRegistry(self.table), LoadShedder()
        self.recorder = Mock(trace_exporter=None)
        admission = LimiterAdmission(self.limiters, self.table)
        self.driver = AsyncDriver(admission=admission)
        self.dispatcher = Dispatcher(
            validator=CallValidator(self.table, api_keys),
            load_shedder=self.load_shedder,
            access_enforcer=AccessEnforcer(api_keys),
            limiters=self.limiters,
            environment=DispatchEnvironment(TableRouteSource(self.table), self.recorder, Random(0), admission),
            driver=self.driver,
            recorder=self.recorder,
        )

    def add_pool(self, name="primary", **fields):
        pool = self.table.pools[name] = build_pool(name, **fields)
        return pool

    def add_endpoint(self, agent_id, reply=SUCCESS, *, capability="primary", **fields):
        """Add an endpoint, and return its transport."""
        pool, transport = self.table.pools.get(capability) or self.add_pool(capability), ScriptedTransport(reply)
        host = self.table.hosts[agent_id] = Host(EndpointInfo(agent_id, **fields))
        pool.members[agent_id] = PoolMember(host, {"http": transport})
        return transport

    def create_call(self, capability="primary", *, caller=None, **options):
        caller = caller or Caller("caller", "agent", ALL_GRANTS)
        return create_call(caller, capability, msgspec.Raw(b"1"), "0" * 32, **options)

    async def run_call(self, capability="primary", **options):
        """Return the winning Attempt, or the Problem."""
        try:
            return await self.dispatcher.dispatch_call(self.create_call(capability, **options))
        except Problem as problem:
            return problem

    def start_calls(self, call_count, capability="primary", **options):
        """Start concurrent calls, and return a future for the list of their results."""
        return asyncio.gather(*(self.run_call(capability, **options) for _ in range(call_count)))

    def count_held_permits(self):
        return sum(limiter.acquired_count + limiter.uncommitted_count for limiter in self.limiters.limiters.values())
