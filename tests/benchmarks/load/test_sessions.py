"""What a load sends, played in virtual time through the feed that a load process uses."""

import json
import math
from array import array
from os.path import commonprefix

import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.load.feeds import Feed
from benchmarks.load.messages import Plan
from benchmarks.server_info import ServerInfo
from benchmarks.servers.preflight import notes_on, plan_load
from benchmarks.workloads.bodies import public_part
from benchmarks.workloads.data import Prompt, PromptSet, Trace
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.schedule import longest_request_tokens, session_warmup_s
from benchmarks.workloads.spec import Load, Workload
from benchmarks.workloads.text import TokenScale
from tests.support.measuring import measured
from tests.support.scripted_server import steady, whole_reply

REPLY_S = 1.0
CHAT = {"prompt_tokens": "50", "output_tokens": "5", "shared_prefix_tokens": 30, "turns": "3"}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
SALTED = ("cache_salt",)


def words_of(request):
    return {"content": f" reply{request.session}.{request.shape.turn}" * request.shape.output_tokens}


def played(workload, *, answer=words_of, plan=None, **load):
    """Each request, with its due time and body. An answer of None is a failure."""
    settings = {"model": "m", "nonce": "a"} | (plan or {})
    feed = Feed(Plan(endpoint=Endpoint(url="http://127.0.0.1:9"), workload=workload, load=Load(**load), **settings))
    sent, in_flight = [], []
    while in_flight or feed.next_due_s < math.inf:
        if in_flight and (ends_s := in_flight[0].due_s + REPLY_S) <= feed.next_due_s:
            request = in_flight.pop(0)
            said = answer(request)
            if request.reply.message is not None:
                request.reply.message = said
            request.reply.usage_tokens, request.reply.prompt_tokens = request.shape.output_tokens, 100
            feed.ended(request, ends_s, ok=said is not None)
        else:
            feed.prepare(feed.next_due_s + 0.25)
            due_s, request = feed.next_due_s, feed.take()
            request.due_s, request.body = due_s, json.loads(request.payload.partition(b"\r\n\r\n")[2])
            sent.append(request)
            in_flight.append(request)
    return sent


def words_in(request):
    return request.body.get("prompt", "").split() or [
        word for message in request.body["messages"] for word in message["content"].split()
    ]


def shared_words(one, other):
    return len(commonprefix([words_in(one), words_in(other)]))  # noqa: RUF071


def trace_of(start_s, prompt_tokens, output_tokens, *, blocks=(), block_tokens=512, **sessions):
    codes = {"turn": "H", "think_s": "f", "continues": "H", "kept_tokens": "i"}
    return Trace(
        start_s=array("d", start_s).tobytes(),
        prompt_tokens=array("i", prompt_tokens).tobytes(),
        output_tokens=array("i", output_tokens).tobytes(),
        block_ids=array("q", [block for row in blocks for block in row]).tobytes(),
        block_ends=array("q", [sum(map(len, blocks[: row + 1])) for row in range(len(blocks))]).tobytes(),
        block_tokens=block_tokens,
        **{name: array(codes[name], values).tobytes() for name, values in sessions.items()},
    )


def own(*prompts, **options):
    return Workload(data=PromptSet(prompts=list(prompts)), **options)


def user(content):
    return {"role": "user", "content": content}


def call(call_id, name="weather", arguments='{"city": "Oslo"}'):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


AGENT = [
    user("Is it raining?"),
    {"role": "assistant", "content": None, "tool_calls": [call("recorded")]},
    {"role": "tool", "tool_call_id": "recorded", "content": "rain"},
    {"role": "assistant", "content": "It is."},
    user("Thanks."),
]
BRANCHING = trace_of(
    [0] * 4,
    [10_000, 12_000, 15_000, 9000],
    [500, 500, 500, 500],
    turn=[1, 2, 3, 4],
    think_s=[0, 8, 4, 2],
    continues=[0, 1, 2, 1],
    kept_tokens=[0, 10_500, 12_500, 6000],
)


def test_a_turn_holds_the_conversation_so_far_with_the_servers_own_replies():
    first, second, third, other, *_ = played(Workload(**CHAT), concurrency=1, requests=6)
    assert [each["role"] for each in third.body["messages"]] == ["system", *["user", "assistant"] * 2, "user"]
    assert third.body["messages"][:4] == second.body["messages"]
    assert second.body["messages"][:3] == [*first.body["messages"], {"role": "assistant", **words_of(first)}]
    assert [len(words_in(each)) for each in (first, second, third)] == [50, 75, 100]
    assert [each.reusable_tokens for each in (first, second, third, other)] == [0, 55, 80, 30]
    assert (other.session, shared_words(first, other)) == (2, 30)


def test_a_completions_turn_begins_with_exactly_the_prompt_and_reply_before():
    first, second = played(Workload(**CHAT, api="completions"), concurrency=1, requests=2)
    assert second.body["prompt"].startswith(first.body["prompt"] + words_of(first)["content"])


def test_prompts_share_only_the_prefix_and_only_within_a_run():
    workload = Workload(prompt_tokens="50", shared_prefix_tokens=20)
    one, sibling, later = (
        played(workload, concurrency=2, requests=2, plan={"nonce": nonce, "shard": shard, "shards": 2})[0]
        for nonce, shard in (("a", 0), ("a", 1), ("b", 0))
    )
    assert (len(one.body["messages"]), len(words_in(one))) == (1, 50)
    assert (shared_words(one, sibling), shared_words(one, later)) == (20, 0)


def test_a_turn_is_due_its_think_time_after_the_reply_and_a_rate_counts_sessions():
    sent = played(Workload(**CHAT, think_time="2s"), rate_rps=0.1, arrivals="constant", duration_s=14)
    assert [(each.due_s, each.session) for each in sent] == [(0, 1), (3, 1), (6, 1), (10, 2), (13, 2)]


def test_a_failed_turn_ends_its_session_and_the_user_begins_another():
    def answer(request):
        return None if (request.session, request.shape.turn) == (1, 2) else words_of(request)

    sent = played(Workload(**CHAT), answer=answer, concurrency=1, requests=5)
    assert [(each.session, each.shape.turn) for each in sent] == [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3)]


@pytest.mark.parametrize("load", [{"concurrency": 4}, {"rate_rps": 2}])
def test_a_number_of_requests_counts_every_turn_past_the_warm_up_in_all_shards(load):
    workload = Workload(**CHAT | {"turns": "1..5"}, think_time="0..2s")
    shards = [played(workload, **load, requests=41, warmup_s=9, plan={"shard": each, "shards": 2}) for each in (0, 1)]
    assert sum(each.due_s >= 9 for shard in shards for each in shard) == 41
    assert not {each.session for each in shards[0]} & {each.session for each in shards[1]}


def test_without_a_warm_up_a_closed_loop_spends_its_requests_on_whole_sessions():
    sent = played(Workload(**CHAT, think_time="0..9s"), concurrency=3, requests=12)
    assert sorted(each.shape.turn for each in sent) == [1] * 4 + [2] * 4 + [3] * 4


@pytest.mark.parametrize("load", [{"concurrency": 100}, {"rate_rps": 2, "arrivals": "constant"}])
def test_after_the_default_warm_up_every_turn_is_as_common_as_any_other(load):
    workload = Workload(prompt_tokens="4", output_tokens="33", turns="4", think_time="15s..25s")
    warmup_s = session_warmup_s(workload)
    turns = [
        each.shape.turn for each in played(workload, **load, warmup_s=warmup_s, duration_s=30) if each.due_s >= warmup_s
    ]
    assert 60 < warmup_s < 80
    assert all(0.18 < turns.count(turn) / len(turns) < 0.32 for turn in (1, 2, 3, 4))


def test_the_presets_fit_their_context_and_their_sessions_fit_the_warm_up():
    for preset in PRESETS.values():
        assert longest_request_tokens(preset, Load(concurrency=1)) <= 8192
        assert (0 < session_warmup_s(preset) < 300) == bool(preset.turns)


@pytest.mark.parametrize("block_tokens", [1, 16, 512])
def test_equal_blocks_of_a_trace_are_equal_text(block_tokens):
    shared = list(range(1024 // block_tokens))
    trace = trace_of([0, 1], [1100, 1300], [1, 1], blocks=[[*shared, 5000], [*shared, 5001]], block_tokens=block_tokens)
    one, other = played(Workload(data=trace))
    assert (len(words_in(one)), shared_words(one, other), other.reusable_tokens) == (1100, 1024, 1024)


@pytest.mark.parametrize("load", [{"concurrency": 1}, {"rate_rps": 1}])
def test_a_traces_blocks_are_reused_under_any_load_but_not_from_one_pass_to_the_next(load):
    trace = trace_of([0, 1], [32, 32], [1, 1], blocks=[[1, 2], [1, 3]], block_tokens=16)
    sent = played(Workload(data=trace), **load, requests=9)
    shared = [max(shared_words(each, before) for before in sent[:at]) for at, each in enumerate(sent) if at]
    assert sorted(shared) == [0] * 4 + [16] * 4
    assert shared == [each.reusable_tokens for each in sent[1:]]


def test_a_traces_turn_keeps_what_it_says_of_any_earlier_turn():
    sent = played(Workload(data=BRANCHING), speed=2)
    assert [each.due_s for each in sent] == [0, 5, 8, 10]
    assert [len(words_in(each)) for each in sent] == [10_000, 12_000, 15_000, 9000]
    assert [shared_words(sent[0], sent[3]), len(sent[3].body["messages"])] == [6000, 1]
    assert len(played(Workload(data=BRANCHING, turns="2"))) == 2


def test_a_scaled_trace_fits_and_keeps_its_reusable_share():
    blocks = trace_of([0, 1], [10_240] * 2, [99] * 2, blocks=[range(20), [*range(15), *range(30, 35)]])
    for trace, share in ((BRANCHING, 29 / 46), (blocks, 15 / 40)):
        sent = played(Workload(data=trace, scale_to_tokens=512))
        assert 480 < max(len(words_in(each)) + each.body["max_tokens"] for each in sent) <= 512
        assert sum(each.reusable_tokens for each in sent) / sum(len(words_in(each)) for each in sent) == pytest.approx(
            share, abs=0.01
        )
        assert shared_words(sent[0], sent[-1]) == pytest.approx(sent[-1].reusable_tokens, abs=2)


@pytest.mark.parametrize(("prompt_tokens", "clips"), [("100", True), ("1", False)])
def test_a_session_never_outgrows_the_context(prompt_tokens, clips):
    plan = {"context_tokens": 300, "scale": TokenScale(turn_tokens=10)}
    workload = Workload(prompt_tokens=prompt_tokens, output_tokens="5", turns="40")
    for each in played(workload, concurrency=1, requests=40, clip_to_context=clips, plan=plan):
        assert len(words_in(each)) + 10 * (len(each.body["messages"]) // 2) + 5 <= 300


def test_a_row_is_sent_as_given_under_the_extra_body():
    fields = {"tools": TOOLS, "temperature": 0.7, "top_p": 0.9, "response_format": {"type": "json_object"}}
    workload = own(Prompt(messages=AGENT, fields=fields, output_tokens=9), extra_body='{"top_p": 1, "seed": 3}')
    (sent,) = played(workload, concurrency=1, requests=1, plan={"fields": SALTED})
    ours = {"model": "m", "stream": True, "max_tokens": 9, "cache_salt": sent.body["cache_salt"]}
    assert sent.body == fields | ours | {"messages": AGENT, "top_p": 1, "seed": 3}


def test_salts_differ_between_passes_and_between_rows_with_their_own():
    rows = [Prompt(messages=[user("a")], fields=fields) for fields in ({}, {}, {"cache_salt": "x" * 128})]
    salts = [each.body["cache_salt"] for each in played(own(*rows), concurrency=1, requests=6, plan={"fields": SALTED})]
    assert (len(set(salts[:3])), len(set(salts))) == (2, 4)
    assert max(map(len, salts)) <= 128  # vLLM's limit.


@pytest.mark.parametrize("content", ["Hi", None, [{"type": "image_url", "image_url": {"url": "data:,"}}]])
def test_without_a_salt_any_first_message_is_marked_anew_for_each_pass(content):
    sent = played(own(Prompt(messages=[user(content)])), concurrency=1, requests=2)
    one, other = (each.body["messages"][0]["content"] for each in sent)
    assert one != other
    assert one[len(one) - len(content or "") :] == (content or "")


@pytest.mark.parametrize(
    ("calls", "sent_call"),
    [
        ([call("own", arguments="{}")], call("own", arguments="{}")),
        ([call("own", name="clock")], call("recorded")),
        ([call("own", arguments='{"ci')], call("recorded")),
        ([call("own"), call("more")], call("recorded")),
        (None, call("recorded")),
    ],
)
def test_tool_results_follow_the_servers_calls_if_they_fit_and_else_the_recorded_ones(calls, sent_call):
    said = {"content": "Let me look."} | ({"tool_calls": calls} if calls else {})
    workload = own(Prompt(messages=AGENT, output_tokens=7), turns="9")
    first, _, third = played(workload, answer=lambda _: said, concurrency=1, requests=3, plan={"fields": SALTED})
    reply = {"role": "assistant", "content": "Let me look."}
    result = AGENT[2] | {"tool_call_id": sent_call["id"]}
    assert first.body["messages"] == AGENT[:1]
    assert third.body["messages"] == [AGENT[0], reply | {"tool_calls": [sent_call]}, result, reply, AGENT[4]]
    assert third.reusable_tokens == 107


def test_a_reply_that_reasoned_is_not_counted_on_to_be_reusable():
    workload, said = own(Prompt(messages=AGENT), turns="2"), {"reasoning": "Hm.", "content": "No."}
    assert played(workload, answer=lambda _: said, concurrency=1, requests=2)[1].reusable_tokens == 100


@pytest.mark.parametrize(
    ("workload", "remedy"),
    [
        (Workload(turns="0"), "Write a count"),
        (Workload(turns="2", think_time="5s..1s"), "Write a duration"),
        (Workload(think_time="1s"), "--turns"),
        (Workload(extra_body="[1]"), "not a JSON object"),
        (Workload(extra_body='{"stream": false}'), "leave it out"),
        (Workload(extra_body='{"max_tokens": 5}'), "--output-tokens"),
        (Workload(scale_to_tokens=512), "Only a trace"),
        (Workload(data=trace_of([0], [1], [1]), turns="2"), "session id"),
        (own(Prompt(messages=[user("Hi")]), turns="2"), "earlier replies"),
        (own(Prompt(messages=AGENT), api="completions"), "Choose chat"),
    ],
)
def test_a_workload_that_cannot_be_played_is_refused_with_the_remedy(workload, remedy):
    with pytest.raises(BadInput, match=remedy):
        workload.check()


def test_only_numbers_and_switches_of_an_extra_body_are_published():
    public = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    private = {"api_key": "sk-1", "metadata": {"user": "ann"}, "stop": ["secret"]}
    assert public_part(public | private) == public | dict.fromkeys(private, "…")
    assert "sk-1" not in Workload(extra_body=json.dumps(private)).describe()


def test_the_context_check_counts_history_and_suggests_scaling(serve):
    endpoint = Endpoint(url=serve(routes={"/tokenize": {"count": 90}}).url)
    server, load = ServerInfo(model="m", context_tokens=100), Load(concurrency=1)
    plan_load(endpoint, server, own(Prompt(messages=AGENT), output_tokens="5"), load)
    with pytest.raises(BadInput, match=r"needs 105 tokens.*--turns"):
        plan_load(endpoint, server, own(Prompt(messages=AGENT), output_tokens="5", turns="3"), load)
    with pytest.raises(BadInput, match="--scale-to 100"):
        plan_load(endpoint, server, Workload(data=BRANCHING), load)


def test_a_rows_model_is_sent_only_where_the_server_lists_it(serve):
    server = serve(routes={"/v1/models": {"data": [{"id": "base"}, {"id": "lora"}]}})
    rows = [Prompt(messages=[user(model)], fields={"model": model}, output_tokens=2) for model in ("lora", "gpt-4o")]
    report, _ = measured(server.url, workload=own(*rows), concurrency=1, requests=2)
    assert {each.prompt.split()[-1]: each.body["model"] for each in server.requests} == {
        "lora": "lora",
        "gpt-4o": "base",
    }
    said = " ".join(each["message"] for each in report["warnings"])
    assert all(part in said for part in ("that they name: gpt-4o", "lists: lora", "four random words"))


def test_a_default_limit_and_joined_messages_are_noted():
    def notes(**options):
        workload = own(Prompt(messages=[user("a"), user("b")]), **options)
        plan = Plan(
            endpoint=Endpoint(url="http://127.0.0.1:9"), model="m", workload=workload, load=Load(), fields=SALTED
        )
        return " ".join(notes_on(plan))

    assert "got one of 64 tokens" in notes()
    assert "joined" in notes(api="completions")
    assert not notes(output_tokens="500")


def test_a_users_field_that_is_refused_is_never_dropped_nor_ours_for_it(serve):
    refusal = [whole_reply(400, {"error": "Unknown parameter: top_k"})]
    server = serve(lambda request: refusal if "top_k" in request.body else steady()(request))
    with pytest.raises(CannotMeasure, match="top_k"):
        measured(server.url, workload=Workload(extra_body='{"top_k": 5}'), concurrency=1, requests=5)
    assert all({"top_k", "ignore_eos", "stream_options"} <= each.body.keys() for each in server.requests)


def test_the_emulator_finds_in_its_cache_what_sessions_allow(emulator_url):
    workload = Workload(prompt_tokens="300", output_tokens="8", shared_prefix_tokens=200, turns="3")
    report, records = measured(emulator_url, workload=workload, concurrency=1, requests=6)
    assert (report["sessions"]["started"], report["sessions"]["completed"]) == (2, 2)
    assert records["prompt_tokens"].tolist() == [300, 408, 516] * 2
    assert abs(records["reusable_tokens"] - records["cached_tokens"]).max() <= report["prefix_cache"]["block_tokens"]
