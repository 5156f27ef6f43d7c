"""Serves a handler on the mq channel, from the endpoint's Kafka topic.

A request's offset is committed before it runs, so a restarted process runs nothing twice. Handlers run concurrently
with polling, so a long call does not evict the consumer from its group.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from itertools import count

from aiokafka import AIOKafkaProducer, ConsumerRecord
from aiokafka.errors import CommitFailedError, IllegalStateError
from cachetools import TLRUCache

from agent_reach.call_context import Call
from agent_reach.handlers.handler import Handler
from agent_reach.kafka import clients
from agent_reach.kafka.envelope import MAX_FRAME_BODY_BYTES, CancelFrame, EnvelopeCipher, RequestFrame, ResponseFrame
from agent_reach.provider.responses import (
    NOT_DELIVERED_HEADERS,
    SSE_HEADERS,
    HandlerResponse,
    build_failure_response,
    serve_call,
)
from agent_reach.service_status import ServiceStatus
from agent_reach.wire.heartbeat import KafkaEndpointConfig

RETRY_DELAY_SECONDS = 1
SESSION_TIMEOUT_MS = 10_000  # how long the next consumer waits for the partition after a process is killed
MAX_CONCURRENT_CALLS = 5000
COMMIT_TIMEOUT_SECONDS = 5
CLOCK_SKEW_MARGIN_SECONDS = 60  # an attempt ID is remembered this long after its request has expired
STOP_TIMEOUT_SECONDS = 2  # for the final responses, and again for closing the connections

logger = logging.getLogger("agent_reach")


class KafkaCallConsumer:
    def __init__(
        self,
        config: KafkaEndpointConfig,
        handler: Handler,
        get_relay_time: Callable[[], float],
        status: ServiceStatus,
    ) -> None:
        self.is_ready = False
        self.last_call_at = float("-inf")
        self._config, self._handler, self._get_relay_time, self._status = config, handler, get_relay_time, status
        # For deduplication. It has no size limit, because evicting an unexpired entry would let a replay run.
        self._expiry_by_attempt_id: TLRUCache[bytes, float] = TLRUCache(
            math.inf, lambda _id, expires_at, _now: expires_at + CLOCK_SKEW_MARGIN_SECONDS, get_relay_time
        )
        self._call_tasks: dict[bytes, asyncio.Task[None]] = {}
        self._producers: list[AIOKafkaProducer] = []  # an earlier producer may still have responses to send
        self._is_paused = self._is_stopping = False
        self._commit_lock = asyncio.Lock()  # held from a batch's commit until its calls have started
        self._consume_task = asyncio.create_task(self._consume_with_retry())

    def apply_config(self, config: KafkaEndpointConfig) -> None:
        """Restart consuming if `config` has changed or the consumer is paused."""
        if config != self._config or self._is_paused:
            self._config, self._is_paused = config, False
            self._consume_task.cancel()
            self._consume_task = asyncio.create_task(self._consume_with_retry())

    def pause(self) -> None:
        """Stop taking requests. Those still in the topic remain for the next consumer."""
        self._is_paused = True

    async def stop_accepting(self) -> None:
        """Pause, and wait for a batch that is being committed, because no other consumer would get its calls."""
        self.pause()
        with suppress(TimeoutError):
            async with asyncio.timeout(COMMIT_TIMEOUT_SECONDS), self._commit_lock:
                await asyncio.sleep(0)  # the first step of a call's task adds it to `Handler.active_calls`

    async def stop(self) -> None:
        """Fail the calls that are still in flight, and disconnect."""
        self._is_paused = self._is_stopping = True
        for task in (self._consume_task, *self._call_tasks.values()):
            task.cancel()
        if self._call_tasks:
            await asyncio.wait(self._call_tasks.values(), timeout=STOP_TIMEOUT_SECONDS)
        for task in self._call_tasks.values():
            task.cancel()
        await asyncio.wait(
            [self._consume_task, *(asyncio.create_task(producer.stop()) for producer in self._producers)],
            timeout=STOP_TIMEOUT_SECONDS,
        )

    async def _consume_with_retry(self) -> None:
        config, producer = self._config, None
        while not self._is_paused:
            try:
                await clients.create_topic(config.broker, config.topic)
                producer = producer or await self._start_producer(config)
                await self._consume_topic(config, producer)
            except Exception as error:
                self._status.record_transient_error("Kafka broker", f"{config.broker.servers}: {error}")
                await asyncio.sleep(RETRY_DELAY_SECONDS)

    async def _start_producer(self, config: KafkaEndpointConfig) -> AIOKafkaProducer:
        async with AsyncExitStack() as cleanup_stack:
            producer = clients.create_producer(config.broker)
            cleanup_stack.push_async_callback(producer.stop)
            await producer.start()
            cleanup_stack.pop_all()
        self._producers.append(producer)
        return producer

    async def _consume_topic(self, config: KafkaEndpointConfig, producer: AIOKafkaProducer) -> None:
        cipher = EnvelopeCipher(config.secret)
        consumer = clients.create_consumer(
            config.broker,
            config.topic,
            group_id=config.group,
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            session_timeout_ms=SESSION_TIMEOUT_MS,
            heartbeat_interval_ms=1000,
        )
        try:
            await consumer.start()
            self.is_ready = True
            self._status.mark_ready()
            while True:
                batches = await consumer.getmany(timeout_ms=1000, max_records=500)
                if self._is_paused:
                    return
                if not batches:
                    continue
                self.last_call_at = time.monotonic()
                async with self._commit_lock:
                    try:
                        await consumer.commit(
                            {partition: records[-1].offset + 1 for partition, records in batches.items()}
                        )
                    except (CommitFailedError, IllegalStateError):  # rebalance; the partition's next owner gets them
                        for partition in batches.keys() & consumer.assignment():
                            consumer.seek(partition, batches[partition][0].offset)
                        await asyncio.sleep(0.1)
                        continue
                    for records in batches.values():
                        for record in records:
                            self._handle_record(record, cipher, producer)
        finally:
            await consumer.stop()

    def _handle_record(
        self, record: ConsumerRecord[bytes, bytes], cipher: EnvelopeCipher, producer: AIOKafkaProducer
    ) -> None:
        attempt_id, now = record.key or b"", self._get_relay_time()
        frame = cipher.decrypt_frame(record.key, record.value)
        if isinstance(frame, CancelFrame) and attempt_id in self._call_tasks:
            self._call_tasks[attempt_id].cancel()
        if not isinstance(frame, RequestFrame) or frame.expires_at <= now or attempt_id in self._expiry_by_attempt_id:
            return
        self._expiry_by_attempt_id[attempt_id] = frame.expires_at
        task = self._call_tasks[attempt_id] = asyncio.create_task(
            self._handle_request(attempt_id, frame, cipher, producer)
        )
        task.add_done_callback(lambda _: self._call_tasks.pop(attempt_id))

    async def _handle_request(
        self, attempt_id: bytes, request: RequestFrame, cipher: EnvelopeCipher, producer: AIOKafkaProducer
    ) -> None:
        frame_numbers, has_sent_events = count(), False

        async def send_response(response: HandlerResponse, *, is_last: bool) -> None:
            offsets = range(0, len(response.body) or 1, MAX_FRAME_BODY_BYTES)
            for offset in offsets:
                body = response.body[offset : offset + MAX_FRAME_BODY_BYTES]
                frame = ResponseFrame(
                    next(frame_numbers), response.status, response.headers, body, is_last and offset == offsets[-1]
                )
                try:
                    await producer.send_and_wait(
                        request.reply_to, cipher.encrypt_frame(attempt_id, frame), attempt_id, clients.PARTITION
                    )
                except clients.CLIENT_ERRORS as error:
                    logger.warning("Cannot send a response to Kafka topic %s: %s", request.reply_to, error)
                    raise asyncio.CancelledError from None

        async def send_events(events: bytes) -> None:
            nonlocal has_sent_events
            has_sent_events = True
            timeout.reschedule(asyncio.get_running_loop().time() + max(timeout_seconds, 1))
            await send_response(HandlerResponse(200, SSE_HEADERS, events), is_last=False)

        timeout_seconds = request.expires_at - self._get_relay_time()
        call = Call.from_headers(
            {name.lower(): value for name, value in request.headers.items()}
            | {"reach-timeout-ms": str(max(1, int(timeout_seconds * 1000)))}
        )
        if len(self._call_tasks) > MAX_CONCURRENT_CALLS:
            await send_response(HandlerResponse(429, NOT_DELIVERED_HEADERS), is_last=True)
            return
        self._handler.active_calls[attempt_id] = call  # so that a drain also waits for the response to be sent
        try:
            try:
                async with asyncio.timeout(timeout_seconds) as timeout:
                    final_response = await serve_call(self._handler, request.payload, call, send_events)
            except TimeoutError:  # the relay has timed out too, or is down
                return
            except asyncio.CancelledError:
                if not self._is_stopping:
                    raise
                # This channel has no disconnect for the relay to detect, so the caller would wait until its deadline.
                final_response = build_failure_response(has_sent_events=has_sent_events)
            await send_response(final_response, is_last=True)
        finally:
            del self._handler.active_calls[attempt_id]
