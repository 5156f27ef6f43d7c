from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from agent_reach.wire.sse import SseFramer

event_lines = st.lists(st.sampled_from([b"data: a", b": b"]), min_size=1)


@given(st.lists(event_lines), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.data())
def test_framer_emits_only_complete_events_for_any_chunking(events, newline, data):
    stream = b"".join(newline.join([*lines, b"", b""]) for lines in events)
    offsets = sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})
    framer = SseFramer()
    outputs = [framer.feed_chunk(stream[start:end]) for start, end in pairwise(offsets)]
    assert all(output.endswith(b"\n\n") for output in outputs if output)
    assert b"".join(outputs) == stream.replace(newline, b"\n")
