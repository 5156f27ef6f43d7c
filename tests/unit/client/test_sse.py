import msgspec
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.wire.sse import SseFramer, encode_event, parse_events


@given(st.lists(st.text('a:\r\n\u2028é🙂 "\\\0')), st.integers(1, 50))
def test_events_are_reassembled_from_chunks_of_any_size(texts, chunk_size):
    event_data = [msgspec.json.encode(text) for text in texts]
    encoded_stream, framer = b"".join(map(encode_event, event_data)), SseFramer()
    chunks = [encoded_stream[offset : offset + chunk_size] for offset in range(0, len(encoded_stream), chunk_size)]
    assert [data for chunk in chunks for _, data in parse_events(framer.feed_chunk(chunk))] == event_data
