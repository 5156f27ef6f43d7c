"""A Kafka broker on loopback, which is librdkafka's mock cluster, and a proxy for the features that it lacks."""

import asyncio
import ctypes
import time
from functools import cache, cached_property

import confluent_kafka

from tests.support.stubs.stub_agent import stub_loop

TIMEOUT_SECONDS = 30

# API keys and an error code of the Kafka protocol.
METADATA, FIND_COORDINATOR, SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 3, 10, 17, 18, 36
SASL_AUTHENTICATION_FAILED = 58


@cache
def get_mock_broker():
    """Return the broker of this process. Tests share it by using unique agent IDs."""
    return MockBroker()


def build_kafka_config(broker_address, extra_fields=""):
    """Return a relay.yaml with an HTTP channel, and an mq channel of lower priority that has `extra_fields`."""
    mq_fields = f'broker: "kafka://{broker_address}", topic_prefix: t, group_prefix: g, fetch_wait_ms: 20{extra_fields}'
    return f"channels: [{{type: http, name: web, priority: 10}}, {{type: mq, name: bridge, priority: 3, {mq_fields}}}]"


class MockBroker:
    def __init__(self):
        self.address = _start_mock_cluster()
        self.port = int(self.address.rpartition(":")[2])

    @cached_property
    def _producer(self):
        return confluent_kafka.Producer({"bootstrap.servers": self.address, "log_level": 0})

    def list_topics(self):
        return list(self._producer.list_topics(timeout=TIMEOUT_SECONDS).topics)

    def write_record(self, topic, key, value):
        self._producer.produce(topic, value, key, partition=0)
        assert self._producer.flush(TIMEOUT_SECONDS) == 0

    def read_records(self, topic):
        """Return the key and value of every record in `topic`."""
        settings = {"bootstrap.servers": self.address, "group.id": "test-reader", "fetch.wait.max.ms": 10}
        consumer = confluent_kafka.Consumer(settings | {"enable.partition.eof": True, "enable.auto.commit": False})
        consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
        records, deadline = [], time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            record = consumer.poll(1)
            if record is None:
                continue
            if record.error():  # the end of the partition
                break
            records.append((record.key(), record.value()))
        consumer.close()
        return records


class KafkaProxy:
    """A proxy for `broker` that adds TLS and SASL/PLAIN, and can be stopped. `credentials` is (username, password)."""

    def __init__(self, broker, tls_context=None, credentials=None):
        self.port = 0
        self._broker, self._tls_context, self._credentials = broker, tls_context, credentials
        self._writers = set()
        self.start()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def start(self):
        starting = asyncio.start_server(self._serve_connection, "127.0.0.1", self.port, ssl=self._tls_context)
        self._server = stub_loop.run_coroutine(starting)
        self.port = self._server.sockets[0].getsockname()[1]

    def stop(self):
        async def abort_connections():
            self._server.close()
            for writer in self._writers:
                writer.transport.abort()

        stub_loop.run_coroutine(abort_connections())

    async def _serve_connection(self, reader, writer):
        self._writers.add(writer)
        broker_reader, broker_writer = await asyncio.open_connection("127.0.0.1", self._broker.port)
        is_authenticated = not self._credentials
        try:
            while request := await _read_frame(reader):
                request_type, correlation_id = int.from_bytes(request[:2]), request[4:8]
                if request_type == SASL_HANDSHAKE:
                    response = correlation_id + b"\0\0" + (1).to_bytes(4) + b"\0\5PLAIN"
                elif request_type == SASL_AUTHENTICATE:
                    is_authenticated = request.endswith("\0".join(["", *self._credentials]).encode())
                    error_code = 0 if is_authenticated else SASL_AUTHENTICATION_FAILED
                    response = correlation_id + error_code.to_bytes(2) + b"\0\0" + bytes(4)
                elif request_type == API_VERSIONS or is_authenticated:
                    broker_writer.write(len(request).to_bytes(4) + request)
                    response = self._rewrite_response(request_type, await _read_frame(broker_reader))
                else:
                    break
                writer.write(len(response).to_bytes(4) + response)
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            writer.close()
            broker_writer.close()

    def _rewrite_response(self, request_type, response):
        """Advertise the two SASL requests, and replace the broker's address with the proxy's."""
        if request_type == API_VERSIONS:
            entry_count = int.from_bytes(response[6:10])
            entries_end = 10 + 6 * entry_count
            sasl_entries = b"\0\x11\0\0\0\1" + b"\0\x24\0\0\0\0"  # request type, minimum and maximum version
            entries = (entry_count + 2).to_bytes(4) + response[10:entries_end] + sasl_entries
            return response[:6] + entries + response[entries_end:]
        if request_type in (METADATA, FIND_COORDINATOR):
            broker_address, proxy_address = (b"127.0.0.1" + port.to_bytes(4) for port in (self._broker.port, self.port))
            return response.replace(broker_address, proxy_address)
        return response


def _start_mock_cluster():
    """Start a cluster of one broker that runs until the process exits, and return its address.

    This uses the C API in rdkafka_mock.h, because the Python binding cannot remove the delay of 3 s before a consumer
    group's first rebalance.
    """
    library = ctypes.CDLL(confluent_kafka.cimpl.__file__)
    for function in library.rd_kafka_conf_new, library.rd_kafka_new, library.rd_kafka_mock_cluster_new:
        function.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    error_buffer = ctypes.create_string_buffer(512)
    error_arguments = error_buffer, ctypes.c_size_t(len(error_buffer))
    settings = ctypes.c_void_p(library.rd_kafka_conf_new())
    library.rd_kafka_conf_set(settings, b"log_level", b"0", *error_arguments)
    producer = ctypes.c_void_p(library.rd_kafka_new(0, settings, *error_arguments))
    assert producer, error_buffer.value
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(producer, 1))
    library.rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0)
    return library.rd_kafka_mock_cluster_bootstraps(cluster).decode()


async def _read_frame(reader):
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
