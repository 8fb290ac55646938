import gzip
import math
import zlib
from collections import Counter
from itertools import pairwise

import httptools
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.load.reply import EventParser, Inflater, Reply
from benchmarks.record_layout import NOT_KNOWN, gap_bin
from tests.support.scripted_server import DONE, event, token, usage

ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
LAST = token(finish="length")


def read(*pieces, whole=True):
    """Piece n arrives at time n."""
    reply = Reply()
    for at, piece in enumerate(pieces):
        reply.feed(piece, at)
    failure = reply.close(whole=whole)
    return reply, failure and failure.kind


def bins(*gaps_s):
    return Counter(map(gap_bin, gaps_s))


def saying(index=0, finish=None, **fields):
    return event({"choices": [{"index": index, "delta": fields, "finish_reason": finish}]})


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize(
    ("stream", "events"),
    [
        (b"data:a\r\rdata: b\r\n\r\n", [(b"", b"a"), (b"", b"b")]),
        (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", [(b"", b"a")]),
        (b": ping\n\nid: 1\nretry: 5\nevent: e\ndata: a\ndata\ndata:  b\n\n", [(b"e", b"a\n\n b")]),
        (b"event: e\n\ndata: a\n\ndata: cut\n", [(b"", b"a")]),
    ],
)
def test_events_follow_the_specification(stream, events):
    assert EventParser().feed(stream) == events


PIECES = [
    ROLE,
    token(),
    token("é😀"),
    token(""),
    LAST,
    usage(3),
    DONE,
    b": hi\n",
    b"\n",
    b"\r",
    b"\xef\xbb\xbf",
    b"data: ",
]
PIECES += [b"event: error\n", b"event: ping\n", event({"error": "x"}), b"data: {\n", b"data: }\n", b"\xff"]


@given(
    pieces=st.lists(st.sampled_from(PIECES) | st.binary(max_size=6), max_size=12),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    cuts=st.lists(st.integers(0, 2000), max_size=30),
)
def test_however_the_bytes_are_split_the_record_is_the_same(pieces, newline, cuts):
    def record(parts):
        reply = Reply(message={})
        for part in parts:
            reply.feed(part, 0.0)
        counts = reply.outputs, reply.usage_tokens, reply.prompt_tokens
        return reply.close(whole=True), counts, reply.first_at, reply.gaps.counts, reply.message

    pieces = [piece.replace(b"\n", newline) for piece in pieces]
    stream = b"".join(pieces)
    assert (
        record([stream]) == record(pieces) == record(split(stream, cuts)) == record(split(stream, range(len(stream))))
    )


@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=3),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(
                    ["choices", "delta", "content", "usage", "completion_tokens", "finish_reason", "error"]
                ),
                inner,
            )
        ),
    )
)
def test_any_json_ends_as_a_success_or_a_named_failure(value):
    reply, failure = read(event(value), LAST, DONE)
    assert failure in (None, "malformed", "stream_error")
    assert 0 < (reply.usage_tokens or 1) < 2**31


@pytest.mark.parametrize(
    "delta",
    [
        {"content": " "},
        {"reasoning": "a"},
        {"reasoning_content": "a"},
        {"tool_calls": [{"index": 0}]},
        {"refusal": "no"},
    ],
)
def test_the_first_token_is_the_first_output_of_any_kind(delta):
    reply, failure = read(ROLE, token(""), event({"choices": [{"delta": delta}]}), LAST, usage(2), DONE)
    assert (failure, reply.first_at, reply.last_at) == (None, 2, 3)


def test_the_closing_chunks_are_not_the_last_token():
    reply, _ = read(token(), token(), token("", "stop"), usage(2), DONE)
    assert reply.last_at == 1


def test_tokens_without_text_count_when_usage_shows_them():
    by_total, _ = read(token(""), token(), token("", "length"), usage(3), DONE)
    running = [token("", usage={"completion_tokens": count}) for count in (0, 1, 4)]
    by_running_usage, _ = read(*running, DONE)
    assert [(each.first_at, each.last_at) for each in (by_total, by_running_usage)] == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("pieces", "whole", "kind"),
    [
        ([token(), event({"error": {"message": "engine died"}}), DONE], True, "stream_error"),
        ([token(), event({"object": "error", "message": "old vLLM"}), DONE], True, "stream_error"),
        ([token(), b"event: error\ndata: overloaded\n\n"], True, "stream_error"),
        ([token(), token("", "abort"), DONE], True, "stream_error"),
        ([token(), b"data: {broken\n\n", LAST, DONE], True, "malformed"),
        ([b"data: " + b"x" * 2**23], True, "malformed"),
        ([token()], True, "truncated"),
        ([token(), LAST], False, "truncated"),
        ([ROLE, token("", "stop"), usage(1), DONE], True, "empty"),
        ([DONE], True, "empty"),
        ([], True, "empty"),
        ([b'{"choices": []}'], True, "not_a_stream"),
        ([token(), LAST], True, None),
        ([token(), DONE], False, None),
        ([b"event: ping\ndata: 1\n\n", b'data: {"choices":[{"text":"\xff"}]}\n\n', DONE], True, None),
    ],
)
def test_a_stream_is_judged_by_what_it_holds(pieces, whole, kind):
    assert read(*pieces, whole=whole)[1] == kind


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "tokens", "kind"),
    [
        ("vllm/chat-stream-usage", 6, None),
        ("vllm/chat-stream-ignore-eos", 12, None),
        ("vllm/completions-stream-ngram", 16, None),
        ("vllm/completions-stream", 6, None),
        ("vllm/stream-sigkill", 3, "truncated"),
        ("llama.cpp/chat-stream", 6, None),
        ("llama.cpp/completions-stream", 6, None),
    ],
)
def test_real_engines_streams(shared, name, tokens, kind):
    class Wire:
        pieces, whole = [], False
        on_body = pieces.append

        def on_message_complete(self):
            self.whole = True

    wire = Wire()
    httptools.HttpResponseParser(wire).feed_data((shared / f"captures/{name}.http").read_bytes())
    reply, failure = read(*wire.pieces, whole=wire.whole)
    assert (reply.usage_tokens or reply.outputs, failure) == (tokens, kind)
    assert sum(reply.gaps.counts.values()) == (3 if "ngram" in name else tokens - 1)


COUNTS = {"prompt_tokens": 8, "completion_tokens": 5}


@pytest.mark.parametrize(
    "last",
    [
        token(finish="length", x_groq={"id": "r", "usage": COUNTS}),
        event({"choices": [{"delta": {"content": " a"}, "finish_reason": "length", "usage": COUNTS}]}),
    ],
    ids=["Groq", "Moonshot"],
)
def test_usage_is_found_where_hosted_apis_put_it(last):
    filter_results = event({"choices": [], "prompt_filter_results": [], "usage": None})
    reply, failure = read(b": PROCESSING\r\n\r\n", filter_results, token(x_groq={"id": "r"}), last, DONE)
    assert (failure, reply.first_at, reply.last_at, reply.prompt_tokens, reply.usage_tokens) == (None, 2, 3, 8, 5)


@pytest.mark.parametrize(
    ("thinking", "tokens"),
    [([], 2), ([event({"choices": [{"delta": {"reasoning": "a b c"}}]})], 5), ([token()] * 3, 5)],
    ids=["hidden", "streamed apart", "streamed as content"],
)
def test_reasoning_counts_as_output_only_if_it_was_streamed(thinking, tokens):
    counts = event({"choices": [], "usage": COUNTS | {"completion_tokens_details": {"reasoning_tokens": 3}}})
    assert read(*thinking, token(), LAST, counts, DONE)[0].usage_tokens == tokens


def flushed(window_bits):
    packer = zlib.compressobj(wbits=window_bits)
    return lambda data: packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize(
    "pack", [flushed(31), flushed(15), flushed(-15), gzip.compress], ids=["gzip", "deflate", "bare", "gzip each"]
)
def test_compressed_tokens_keep_their_times_however_their_bytes_are_split(pack):
    inflater = Inflater(reply := Reply(), b"any")
    for at, piece in enumerate([ROLE, token(), token(), LAST + usage(3) + DONE]):
        for byte in pack(piece):
            inflater.feed(bytes([byte]), at)
    assert (reply.close(whole=True), reply.first_at, reply.last_at, reply.usage_tokens) == (None, 1, 3, 3)
    assert reply.gaps.counts == bins(1, 1)


def test_an_encoding_that_cannot_be_read_is_named():
    Inflater(reply := Reply(), b"zstd").feed(b"\x28\xb5\x2f\xfd and more", 0)
    assert reply.close(whole=True) == (
        "malformed",
        "The response is encoded as zstd, and is not valid gzip or deflate.",
    )


PING = b": ping\n\n"


def counted(text, tokens, finish=None):
    return token(text, finish, usage={"completion_tokens": tokens})


@pytest.mark.parametrize(
    ("pieces", "gaps_s", "longest"),
    [
        ([ROLE, PING, token(), token(), PING, PING, LAST, PING, usage(3)], [1, 3], (3, 6)),
        ([saying(reasoning="a"), saying(tool_calls=[{"index": 0}]), saying(), LAST], [1, 2], (2, 3)),
        ([token(), token(""), token(""), LAST, usage(4)], [1, 1, 1], (1, 1)),
        ([token(), token(""), token(""), LAST, usage(2)], [3], (3, 3)),
        ([counted("a", 1), counted("", 2), counted("", 2), counted("b c d", 5, "length")], [1, 2], (2, 3)),
        ([token(), token(), PING, PING, saying(finish="stop"), PING, PING, PING, usage(3)], [1], (3, 4)),
        ([token() * 2, PING, token() + LAST], [0, 2, 0], (2, 2)),
        (
            [*[saying(n, content="a") for n in (0, 1, 0)], saying(finish="stop"), saying(1, "stop", content="b")],
            [2, 3],
            (3, 4),
        ),
    ],
    ids=[
        "pings are no output",
        "reasoning and tool calls are",
        "blank tokens",
        "blank keep-alives hide no stall",
        "running usage and speculation",
        "a stall before the finish",
        "a proxy that buffers",
        "two choices",
    ],
)
def test_gaps_are_between_chunks_of_output(pieces, gaps_s, longest):
    reply, failure = read(*pieces, DONE)
    assert (failure, reply.gaps.counts) == (None, bins(*gaps_s))
    assert (reply.gaps.longest_s, reply.gaps.longest_ended_at) == longest


def test_a_reply_of_one_chunk_has_no_longest_gap():
    assert math.isnan(read(ROLE, token(), saying(finish="stop"), DONE)[0].gaps.longest_s)


@pytest.mark.parametrize(
    ("blind_s", "gaps_s"), [(0.001, [1, 3, 0]), (0.1, [1, 3]), (2.5, [1])], ids=["prompt", "late", "absent"]
)
def test_gaps_that_our_late_read_made_up_are_left_out(blind_s, gaps_s):
    reply, _ = read(token(), token(), PING, PING, token() * 2)
    reply.read_late(blind_s, merged=1, waited_s=3)
    assert (reply.gaps.counts, reply.gaps.longest_s, reply.gap_lag_s) == (bins(*gaps_s), 3, blind_s)


@pytest.mark.parametrize(("details", "cached"), [({"cached_tokens": 0}, 0), ({"cached_tokens": 7}, 7), ({}, NOT_KNOWN)])
def test_cached_tokens_are_known_only_if_the_server_says(details, cached):
    counts = event({"choices": [], "usage": COUNTS | {"prompt_tokens_details": details}})
    assert read(LAST, counts, DONE)[0].cached_tokens == cached


@pytest.mark.parametrize("second_index", [1, 0])
def test_what_a_reply_says_is_assembled_only_when_asked(second_index):
    def call(name, arguments):
        return {"id": f"call-{name}", "type": "function", "function": {"name": name, "arguments": arguments}}

    pieces = [ROLE, saying(reasoning="H"), saying(reasoning="m."), token("Ye"), saying(1, content="No"), token("s")]
    for index, name in ((0, "find"), (second_index, "open")):
        parts = [call(name, ""), {"function": {"arguments": "{"}}, {"id": None, "function": {"arguments": "}"}}]
        pieces += [saying(tool_calls=[part | {"index": index}]) for part in parts]
    reply = Reply(message={})
    reply.feed(b"".join(pieces), 0)
    calls = [call("find", "{}"), call("open", "{}")]
    assert (reply.message, reply.choices) == ({"content": "Yes", "reasoning": "Hm.", "tool_calls": calls}, 2)
    assert read(*pieces)[0].message is None
