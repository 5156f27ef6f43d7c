"""A relay's Kafka connection: one producer, and one consumer that routes response frames to waiting attempts."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import MessageSizeTooLargeError, TopicAuthorizationFailedError

from agent_reach.concurrency.background_tasks import BackgroundTasks
from agent_reach.kafka import clients
from agent_reach.kafka.envelope import CancelFrame, EnvelopeCipher, RequestFrame, ResponseFrame
from agent_reach.wire.heartbeat import KafkaBrokerConfig
from agent_reach.wire.sse import BodyTooLargeError
from agent_reach.wire.types import MAX_BODY_BYTES, MAX_DEADLINE_MS
from routing.transports.http_client import ProtocolError

RECONNECT_DELAY_SECONDS = 1
CLOSE_TIMEOUT_SECONDS = 3
MAX_BUFFERED_BYTES = 2 * MAX_BODY_BYTES  # a topic gives no backpressure from the caller to the agent

logger = logging.getLogger(__name__)


class ProduceError(Exception):
    """The request was certainly not written to the broker."""


class KafkaRequest:
    """One attempt's request over Kafka. It is also the UpstreamResponse for that request."""

    def __init__(self, producer: AIOKafkaProducer, topic: str, attempt_id: bytes, cipher: EnvelopeCipher) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.is_in_flight = False  # the agent may still be processing the request
        self._producer, self._topic, self._attempt_id, self._cipher = producer, topic, attempt_id, cipher
        self._chunks: deque[bytes] = deque()
        self._buffered_bytes = self._next_frame_number = 0
        self._error: Exception | None = None
        self._update_event = asyncio.Event()

    async def send(self, request: RequestFrame) -> None:
        """Produce `request`, and wait for the first response frame."""
        self.is_in_flight = True
        (await self.produce_message(request)).add_done_callback(self._handle_produce_result)
        while not self.status:
            await self._wait_for_update()

    async def produce_message(self, message: RequestFrame | CancelFrame) -> asyncio.Future[Any]:
        try:
            ciphertext = self._cipher.encrypt_frame(self._attempt_id, message)
            return await self._producer.send(self._topic, ciphertext, self._attempt_id, clients.PARTITION)  # type: ignore[no-any-return]
        except clients.CLIENT_ERRORS as error:
            self.is_in_flight = False
            raise ProduceError(f"Kafka produce failed ({error})") from None

    def handle_frame(self, ciphertext: bytes | None) -> None:
        frame = self._cipher.decrypt_frame(self._attempt_id, ciphertext)
        if not isinstance(frame, ResponseFrame) or frame.number < self._next_frame_number or self._error:
            return
        self._next_frame_number += 1
        self._buffered_bytes += len(frame.body)
        if frame.number >= self._next_frame_number:
            self._error = ProtocolError("a response frame is missing")
        elif self._buffered_bytes > MAX_BUFFERED_BYTES:
            self._error = ProtocolError(f"the caller is more than {MAX_BUFFERED_BYTES} bytes behind the stream")
        else:
            self.status, self.headers = self.status or frame.status, self.headers or frame.headers
            self._chunks.extend([frame.body] if frame.body else [])
            self.is_in_flight = not frame.is_last
        self._update_event.set()

    async def read_chunk(self) -> bytes:
        while self.is_in_flight and not self._chunks:
            await self._wait_for_update()
        body = self._chunks.popleft() if self._chunks else b""
        self._buffered_bytes -= len(body)
        return body

    async def read(self, max_bytes: int) -> bytes:
        body = bytearray()
        while chunk := await self.read_chunk():
            body += chunk
            if len(body) > max_bytes:
                raise BodyTooLargeError
        return bytes(body)

    async def _wait_for_update(self) -> None:
        if self._error:
            raise self._error
        self._update_event.clear()
        await self._update_event.wait()

    def _handle_produce_result(self, produce_future: asyncio.Future[Any]) -> None:
        """Fail the request if the broker rejected it. After any other error it may be written, so keep waiting."""
        error = None if produce_future.cancelled() else produce_future.exception()
        if isinstance(error, MessageSizeTooLargeError | TopicAuthorizationFailedError):
            self.is_in_flight, self._error = False, ProduceError(f"the Kafka broker rejected the request ({error})")
            self._update_event.set()


class KafkaConnection:
    def __init__(self, broker: KafkaBrokerConfig, reply_topic: str) -> None:
        self.broker, self.reply_topic = broker, reply_topic
        self._producer: AIOKafkaProducer | None = None
        self._last_error = ""
        self._connect_attempted = asyncio.Event()
        self._requests: dict[bytes, KafkaRequest] = {}
        self._known_topics: set[str] = set()
        self._tasks = BackgroundTasks()
        self._consumer_task = self._tasks.start(self._run_consumer_loop())

    async def wait_until_ready(self, topic: str, timeout_seconds: float) -> None:
        """Wait until the reply consumer is positioned and `topic` exists. Raise ProduceError on failure or timeout."""
        if self._producer and topic in self._known_topics and self._is_connected():
            return
        try:
            async with asyncio.timeout(timeout_seconds):
                await self._connect_attempted.wait()
                if not self._producer:
                    raise ProduceError(f"the Kafka broker is unavailable ({self._last_error})")
                # Use shielded tasks, since aiokafka shares one metadata future among all its waiters.
                if not (
                    self._is_connected() or await asyncio.shield(self._tasks.start(self._try_reconnect(self._producer)))
                ):
                    raise ProduceError("the Kafka broker is not responding")
                if not await asyncio.shield(self._tasks.start(self._has_topic(self._producer, topic))):
                    raise ProduceError(f"the Kafka topic {topic} does not exist")
        except TimeoutError:
            raise ProduceError(f"the Kafka broker did not respond within {timeout_seconds:.2g} s") from None
        self._known_topics.add(topic)

    @contextmanager
    def open_request(self, topic: str, attempt_id: bytes, cipher: EnvelopeCipher) -> Iterator[KafkaRequest]:
        """Yield a request that receives the frames for `attempt_id`. On exit, cancel it if it is still in flight."""
        request = self._requests[attempt_id] = KafkaRequest(self._producer, topic, attempt_id, cipher)
        try:
            yield request
        finally:
            del self._requests[attempt_id]
            if request.is_in_flight:
                self._tasks.start(self._send_cancel(request))

    @property
    def is_closed(self) -> bool:
        return self._consumer_task.done()

    def schedule_close(self) -> None:
        """Stop the consumer now, or after the maximum deadline if requests are in flight."""
        asyncio.get_running_loop().call_later(
            MAX_DEADLINE_MS / 1000 if self._requests else 0, self._consumer_task.cancel
        )

    async def close(self) -> None:
        self._consumer_task.cancel()
        await asyncio.wait([self._consumer_task], timeout=CLOSE_TIMEOUT_SECONDS)

    def _is_connected(self) -> bool:
        """Return whether the producer has an open connection.

        A message queued for an unreachable broker would wait until its deadline, and its delivery would be unknown.
        """
        return any(connection.connected() for connection in self._producer.client._conns.values())  # type: ignore[union-attr]

    async def _try_reconnect(self, producer: AIOKafkaProducer) -> bool:
        with suppress(*clients.CLIENT_ERRORS):
            return bool(await producer.client.force_metadata_update())
        return False

    async def _has_topic(self, producer: AIOKafkaProducer, topic: str) -> bool:
        with suppress(*clients.CLIENT_ERRORS):
            return bool(await producer.partitions_for(topic))
        return False

    async def _send_cancel(self, request: KafkaRequest) -> None:
        with suppress(ProduceError, *clients.CLIENT_ERRORS):
            await (await request.produce_message(CancelFrame()))

    async def _run_consumer_loop(self) -> None:
        while True:
            try:
                await self._consume_replies()
            except Exception as error:
                if str(error) != self._last_error:
                    logger.warning("The Kafka broker at %s is unavailable: %s", self.broker.servers, error)
                self._last_error = str(error)
            finally:
                self._producer = None
                self._connect_attempted.set()
            await asyncio.sleep(RECONNECT_DELAY_SECONDS)

    async def _consume_replies(self) -> None:
        """Consume the reply topic from its end and with no group, since only this process's calls need the replies."""
        async with AsyncExitStack() as stack:
            await clients.create_topic(self.broker, self.reply_topic)
            producer, consumer = clients.create_producer(self.broker), clients.create_consumer(self.broker)
            for client in (producer, consumer):
                stack.push_async_callback(client.stop)
                await client.start()
            await producer.partitions_for(self.reply_topic)
            consumer.assign([partition := TopicPartition(self.reply_topic, clients.PARTITION)])
            await consumer.position(partition)
            self._producer, self._last_error = producer, ""
            self._connect_attempted.set()
            async for record in consumer:
                if request := self._requests.get(record.key):
                    request.handle_frame(record.value)
