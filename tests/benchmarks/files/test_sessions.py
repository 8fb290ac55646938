import csv
import io
import json

import numpy as np
import pytest

from benchmarks.errors import BadInput
from benchmarks.files.description import describe
from benchmarks.files.workload_files import read_workload_file
from benchmarks.workloads.data import Prompt

ASKED = [{"role": "user", "content": "Hello"}]
ANSWERED = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "More"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def read(content, **arguments):
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    return read_workload_file(io.BytesIO(text.encode()), **arguments)


def turns(file):
    """Start, turn, think time, prompt tokens, the turn that it continues, and the tokens that it keeps."""
    trace = file.data
    columns = (trace.start_s, trace.turn, trace.think_s, trace.prompt_tokens, trace.continues, trace.kept_tokens)
    return list(zip(*map(np.frombuffer, columns, ("<f8", "<u2", "<f4", "<i4", "<u2", "<i4")), strict=True))


def aiperf(session, tokens, output=10, **more):
    return {"session_id": session, "input_length": tokens, "output_length": output, **more}


def test_aiperfs_turns_add_to_the_history_and_wait_in_milliseconds():
    rows = [aiperf("a", 100, timestamp=1500.5), aiperf("b", 70, timestamp=0.5), aiperf("a", 5, delay=250)]
    file = read([*rows, aiperf("b", 8, timestamp=2000.5), aiperf(None, 9, timestamp=3000.5)])
    assert turns(file) == [
        (0, 1, 0, 70, 0, 0),
        (0, 2, 2, 88, 1, 80),
        (1.5, 1, 0, 100, 0, 0),
        (1.5, 2, 0.25, 115, 1, 110),
        (3, 1, 0, 9, 0, 0),
    ]
    figures = describe(file)
    assert [figures[key] for key in ("sessions", "prompt_tokens", "prefix_reuse")] == [3, 382, 190 / 382]
    assert (figures["turns"]["max"], figures["think_time_s"]["p50"]) == (2, 0.25)


def test_the_history_survives_a_skipped_turn_and_one_with_no_output():
    file = read([aiperf("a", 100), aiperf("a", 20, output="?"), aiperf("a", 5, output=0), aiperf("a", 3)])
    assert [turn[3:] for turn in turns(file)] == [(100, 0, 0), (135, 1, 110), (139, 2, 136)]
    assert (describe(file)["skipped"], describe(file)["rate_rps"]) == (1, None)


@pytest.mark.parametrize(("ids", "tokens", "blocks"), [([3, 4, 5], 2570, []), ([1, 2, 3], 1536, [1, 2, 3])])
def test_a_turn_is_a_whole_prompt_if_its_ids_repeat_those_before(ids, tokens, blocks):
    file = read([aiperf("a", 1024, hash_ids=[1, 2]), aiperf("a", 1536, hash_ids=ids)])
    assert (file.data.prompts[1], list(file.data.blocks_of(1))) == (tokens, blocks)
    assert describe(file)["prefix_reuse"] == pytest.approx(1024 / (1024 + tokens), abs=0.003)


def test_burstgpts_turns_are_whole_prompts_and_think_from_the_end_of_a_reply():
    header = "Timestamp,Session ID,Elapsed time,Request tokens,Response tokens\n"
    file = read(header + "10,a,4,100,20\n12,,1,50,5\n20,a,3,130,30\n21,a,0,0,0\n30,a,1,40,5\n")
    assert turns(file) == [(0, 1, 0, 100, 0, 0), (0, 2, 6, 130, 1, 120), (0, 3, 7, 40, 0, 0), (2, 1, 0, 50, 0, 0)]
    assert describe(file)["duration_s"] == 20


def test_wekas_turns_continue_the_one_that_they_share_most_with():
    def request(t, ids, **more):
        return {"t": t, "in": 16 * len(ids) + 3, "out": 5, "hash_ids": ids, "api_time": 1, **more}

    subagent = {"type": "subagent", "requests": [request(4, [7, 8])]}
    requests = [request(0, [1, 2]), subagent, request(9, [1, 2, 3], think_time=2)]
    file = read([{"id": "same", "block_size": "16", "hash_id_scope": "local", "requests": requests}] * 2)
    assert turns(file) == [(0, 1, 0, 35, 0, 0), (0, 2, 3, 35, 0, 0), (0, 3, 2, 51, 1, 32)] * 2
    assert "no common clock" in file.notes[-1]
    assert [describe(file)[key] for key in ("format", "duration_s", "prefix_reuse")] == ["Weka", None, 32 / 121]


def test_exported_records_keep_their_sessions_apart_by_run():
    header = "start_s,ended_s,ttft_s,e2e_s,prompt_tokens,output_tokens,session,turn,reusable_tokens,concurrency\n"
    file = read(header + "".join(f"0,1,1,1,50,5,1,1,0,{n}\n3,4,1,1,70,5,1,2,54,{n}\n" for n in (1, 2)))
    assert turns(file) == [(0, 1, 0, 50, 0, 0), (0, 2, 2, 70, 1, 54)] * 2


@pytest.mark.parametrize("blank", ["<NA>", "#N/A", "NA"])
def test_rows_whose_session_is_blank_in_any_spelling_are_not_one_session(blank):
    assert not read(f"time_s,session,isl,osl\n0,{blank},5,1\n1,{blank},9,1\n").data.has_sessions


def test_a_session_with_no_start_time_is_placed_by_its_later_turns_or_else_skipped():
    timed = [aiperf("a", 9, timestamp=1000), aiperf("b", 9, timestamp=4000)]
    file = read([*timed, aiperf("c", 7), aiperf("c", 7, timestamp=61_000, delay=10_000), aiperf("d", 5)])
    assert [turn[:3] for turn in turns(file)] == [(0, 1, 0), (3, 1, 0), (50, 1, 0), (50, 2, 10)]
    assert describe(file)["skipped"] == 1
    assert "For 1 of the sessions, the first turn has no time" in " ".join(file.notes)


def test_an_unreadable_think_time_is_refused():
    with pytest.raises(BadInput, match="line 2, column 'delay': 'soon' is not a think time"):
        read([aiperf("a", 1), aiperf("a", 1, delay="soon")])


def langfuse(second, messages, tokens):
    return {
        "type": "GENERATION",
        "sessionId": "s",
        "startTime": f"2026-03-02T10:00:0{second}.000Z",
        "endTime": f"2026-03-02T10:00:0{second + 1}.000Z",
        "input": {"messages": messages, "tools": TOOLS},
        "model": "m",
        "modelParameters": {"temperature": 0, "max_tokens": "Infinity"},
        "usageDetails": {"input": 8, "input_cached_tokens": tokens - 8, "output": 1, "output_reasoning_tokens": 2},
    }


def litellm(second, messages, tokens, *, is_spend_log=False):
    row = {"call_type": "acompletion", "session_id": "s", "startTime": 1.7e9 + second, "endTime": 1.7e9 + second + 1}
    row |= {"model": "m", "prompt_tokens": tokens, "completion_tokens": 3, "cache_hit": "None", "messages": "{}"}
    settings = {"temperature": 0, "tools": TOOLS, "stream": True, "litellm_call_id": "x"}
    if is_spend_log:
        return row | {"proxy_server_request": json.dumps({"messages": messages} | settings)}
    return row | {"messages": messages, "model_parameters": settings}


def as_table(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()} for row in rows)
    return text.getvalue()


@pytest.mark.parametrize("saved", [list, as_table, lambda rows: json.dumps({"data": rows, "meta": {}}, indent=1)])
@pytest.mark.parametrize(
    ("logged", "no_request"),
    [
        (langfuse, {"type": "SPAN"}),
        (litellm, {"cache_hit": True}),
        (lambda *given: litellm(*given, is_spend_log=True), {"cache_hit": "True"}),
    ],
)
def test_a_log_is_a_trace_or_its_prompts(logged, no_request, saved):
    content = saved([logged(5, ASKED + ANSWERED, 30), logged(1, ASKED, 20), logged(2, ASKED, 20) | no_request])
    trace = read(content)
    assert (turns(trace), describe(trace)["skipped"]) == ([(0, 1, 0, 20, 0, 0), (0, 2, 3, 30, 1, 23)], 1)
    both = {"output_tokens": 3, "fields": {"model": "m", "temperature": 0, "tools": TOOLS}}
    assert read(content, expect="prompts").data.prompts == [
        Prompt(messages=ASKED, turn=1, **both),
        Prompt(messages=ANSWERED, turn=2, think_s=3, continues=True, **both),
    ]


def test_a_redacted_log_has_no_prompts_to_send():
    with pytest.raises(BadInput, match="redacted"):
        read([litellm(0, [{"role": "user", "content": "redacted-by-litellm"}], 20)], expect="prompts")


def test_the_reusable_share_of_prompts_counts_history_and_common_starts():
    figures = describe(read([{"turns": ["abcd", "ef"]}, {"turns": ["abxy"]}]))
    assert [figures[key] for key in ("sessions", "prefix_reuse", "think_time_s")] == [2, (4 + 2) / 14, None]


def test_conversations_are_also_described_as_they_would_be_played_turn_by_turn():
    figures = describe(read([{"messages": ASKED + ANSWERED}]))
    assert [figures[key] for key in ("sessions", "prefix_reuse", "prefix_reuse_by_turn")] == [None, 0, (5 + 2) / 18]
    assert figures["turns"]["max"] == 2


def test_a_spend_log_whose_body_is_cut_short_is_still_a_trace():
    assert len(read([litellm(0, ASKED, 20) | {"proxy_server_request": '{"messages": [{"ro'}]).data) == 1


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "expected", "reusable"),
    [("weka_sessions.jsonl", [20, 170, 9_491_691], 0.823), ("weka_turns.csv", [274, 10_983, 1_324_407_290], 0.949)],
)
def test_agent_sessions_have_their_published_totals(shared, name, expected, reusable):
    figures = describe(read_workload_file(shared / "data/sessions" / name))
    assert [figures[key] for key in ("sessions", "requests", "prompt_tokens")] == expected
    assert round(figures["prefix_reuse"], 3) == reusable
