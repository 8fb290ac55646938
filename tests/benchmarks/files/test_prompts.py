import io
import json

import pytest
from arro3.core import Array, DataType, Table
from arro3.io import infer_json_schema, read_json, write_parquet

from benchmarks.errors import BadInput
from benchmarks.files.workload_files import read_workload_file
from benchmarks.workloads.data import Prompt

HELLO = [{"role": "user", "content": "Hello"}]


FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c00001000", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
AGENT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "No", "tool_call_id": "c00001000"},
]


def read(text, **arguments):
    return read_workload_file(io.BytesIO(text.encode() if isinstance(text, str) else text), **arguments)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(*rows, **columns):
    text, packed = lines(*rows).encode(), io.BytesIO()
    packed.close = lambda: None
    table = read_json(io.BytesIO(text), infer_json_schema(io.BytesIO(text))) if rows else Table.from_pydict(columns)
    write_parquet(table, packed)
    return packed.getvalue()


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": "Hello", "max_tokens": 7},
        {"Text": "Hello", "output_tokens": "7", "timestamp": 3},
        {"messages": HELLO, "max_tokens": 7.0},
        {"text_input": "Hello", "output_length": 7},
        {"custom_id": "1", "body": {"messages": HELLO, "max_completion_tokens": 7}},
        {"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}], "max_tokens": 7},
    ],
)
def test_prompts_are_read_in_the_usual_shapes(value):
    for text in (json.dumps(value), json.dumps([value], indent=2)):
        file = read(text)
        assert (file.format, file.data.prompts) == ("JSON Lines prompts", [Prompt(messages=HELLO, output_tokens=7)])


def test_plain_text_has_one_prompt_a_line():
    file = read("[INST] What is 2 + 2?\r\n\r\n  Time, in short, is money.\n")
    assert file.format == "text prompts"
    assert [prompt.text for prompt in file.data.prompts] == ["[INST] What is 2 + 2?", "Time, in short, is money."]


def test_lines_of_figures_are_prompts_when_the_user_says_so():
    assert read("1, 2, 3\n", expect="prompts").data.prompts[0].text == "1, 2, 3"


def test_unusable_prompts_are_counted():
    image = json.dumps({"text": "What is this?", "image": "cat.png"})
    file = read('{"prompt": "a", "cohort": "chat"}\n' * 3 + f'{{"prompt": " "}}\n{image}\n{{"prompt": "cut')
    assert [prompt.cohort for prompt in file.data.prompts] == ["chat"] * 3
    assert [(skip["reason"], skip["first_line"]) for skip in file.skipped] == [
        ("the prompt is empty", 4),
        ("its image, audio or video is not given as a URL", 5),
        ("the line is not valid JSON", 6),
    ]


@pytest.mark.parametrize(
    ("text", "expect", "message"),
    [
        ("t,in,out\n0,1,1\n", "prompts", "it is a trace"),
        ('{"t": 0, "in": 1, "out": 1}', "prompts", "it is a trace"),
        ('{"prompt": "Hello"}', "trace", "it holds prompts"),
        ("Hello\n", "trace", "no column is named"),
        ('{"request_throughput": 7}', None, "Import it as a run"),
    ],
)
def test_a_file_of_another_kind_is_refused(text, expect, message):
    with pytest.raises(BadInput, match=message):
        read(text, expect=expect)


def test_a_batchs_body_is_kept_whole_but_for_streaming_and_the_limit():
    parts = [{"type": "text", "text": "This?"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]
    messages = [*AGENT, user(parts) | {"name": "ann"}, {"role": "assistant", "content": "It is"}]
    fields = {"model": "lora", "tools": TOOLS, "stop": None, "vendor_key": 1, "text": {"a": 1}}
    body = {"messages": messages, "stream": False, "max_tokens": 9, **fields}
    embedding = {"url": "/v1/embeddings", "body": {"input": "Hello"}}
    file = read(lines({"custom_id": "a", "body": body}, embedding))
    assert file.data.prompts == [Prompt(messages=messages, output_tokens=9, fields=fields)]
    assert (file.notes[1], file.skipped[0]["first_line"]) == ("Not sent: 'custom_id'.", 2)


def test_a_datasets_bookkeeping_is_named_and_not_sent():
    fields = {"tools": TOOLS, "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}, "top_k": 5}
    answer = {"role": "assistant", "content": "Dry", "weight": 1}
    file = read(lines({"id": 1, "seed": "def f():", "messages": [*AGENT, answer], **fields, "extra_body": {"x": 1}}))
    assert file.data.prompts == [Prompt(messages=AGENT, fields=fields | {"x": 1})]
    assert file.notes[1] == "Not sent: 'id', 'seed', 'the final recorded reply'."
    assert "--turns replays them turn by turn" in file.notes[2]


def test_sharegpts_functions_become_tools_and_their_calls():
    call = json.dumps({"name": "weather", "arguments": {"city": "Zürich"}})
    turns = [("human", "Rain?"), ("function_call", call), ("observation", "No"), ("gpt", "Dry")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([FUNCTION])}
    with_tools, with_system = read(lines(row, row | {"system": "Be brief", "tools": "[]"})).data.prompts
    assert with_tools == Prompt(messages=AGENT, fields={"tools": TOOLS})
    assert (with_system.messages[0], with_system.fields) == ({"role": "system", "content": "Be brief"}, {})


def test_alpaca_joins_the_instruction_and_its_input_after_the_history():
    row = {"instruction": "Translate", "input": "Hi", "output": "Salut", "system": "S", "history": [["Q", "A"]]}
    assert [(each["role"], each["content"]) for each in read(json.dumps([row])).data.prompts[0].messages] == [
        ("system", "S"),
        ("user", "Q"),
        ("assistant", "A"),
        ("user", "Translate\nHi"),
    ]


def test_listed_turns_follow_the_servers_replies():
    turns = [{"role": "system", "text": "S"}, {"text": "A"}, {"text": "B", "delay": 1500, "output_length": 4}]
    assert read(lines({"question_id": 1, "turns": ["A", "B"]}, {"session_id": "s", "turns": turns})).data.prompts == [
        Prompt(messages=[user("A")], turn=1),
        Prompt(messages=[user("B")], turn=2, continues=True),
        Prompt(messages=[{"role": "system", "content": "S"}, user("A")], turn=1),
        Prompt(messages=[user("B")], turn=2, continues=True, think_s=1.5, output_tokens=4),
    ]


@pytest.mark.parametrize(("key", "continues"), [("text_input", True), ("prompt", True), ("text", False)])
def test_text_in_a_session_is_added_to_it_except_in_aiperfs_single_turns(key, continues):
    prompts = read(lines(*({"session_id": name, key: name} for name in "aba"))).data.prompts
    assert [(each.text, each.turn, each.continues) for each in prompts] == [
        ("a", 1, False),
        ("a", 2, continues),
        ("b", 1, False),
    ]


def test_a_whole_request_that_extends_the_one_before_keeps_what_it_adds():
    rows = ({"conversation_id": 7, "messages": messages} for messages in (AGENT[:1], AGENT, HELLO))
    assert [(each.messages, each.continues) for each in read(lines(*rows)).data.prompts] == [
        (AGENT[:1], False),
        (AGENT[1:], True),
        (HELLO, False),
    ]


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_of_prompts_may_have_settings_and_cells_of_several_lines(separator):
    text = (
        'id|Prompt|temperature|stop|max_tokens\n1|"# Say ""hi"",\n\ntwice"|"0,5"|1|"1,300"\n2|12 + 1?|||\nTotal||||\n'
    )
    assert read(text.replace("|", separator), name="a.csv").data.prompts == [
        Prompt(messages=[user('# Say "hi",\n\ntwice')], output_tokens=1300, fields={"temperature": 0.5, "stop": "1"}),
        Prompt(messages=[user("12 + 1?")]),
    ]


def test_messages_in_a_cell_may_be_as_pandas_writes_them_but_not_cut_short():
    text = f'messages,tools\n"{HELLO}","{TOOLS}"\n"{HELLO}",\n"{str(HELLO)[:-4]}",\n'
    file = read(text, name="a.csv")
    assert file.data.prompts == [Prompt(messages=HELLO, fields={"tools": TOOLS}), Prompt(messages=HELLO)]
    assert "cut short" in file.skipped[0]["reason"]


def test_langchains_types_are_roles():
    row = {"messages": [{"type": kind, "content": "a"} for kind in ("system", "human", "ai", "human")]}
    assert [each["role"] for each in read(lines(row)).data.prompts[0].messages] == [
        "system",
        "user",
        "assistant",
        "user",
    ]


def test_a_tables_turns_wait_in_seconds_and_keep_a_system_prompt_that_changes():
    text = "session_id,timestamp,system,prompt\na,0,S,A\na,7,S,B\na,9,T,C\n"
    turns = [(each.text, each.think_s) for each in read(text, name="a.csv").data.prompts]
    assert turns == [("S\n\nA", None), ("B", 7), ("T\n\nC", 2)]


def test_a_lone_column_needs_no_quotes():
    assert [each.text for each in read('question\nWhy, then?\n"A, b"\n', name="a.csv").data.prompts] == [
        "Why, then?",
        "A, b",
    ]


def test_parquet_gives_rows_without_the_keys_that_it_fills_with_null():
    first, second = read(parquet({"messages": AGENT, "tools": TOOLS}, {"messages": HELLO})).data.prompts
    assert first.messages == [AGENT[0], {"role": "assistant", "tool_calls": [CALL]}, AGENT[2]]
    assert (first.fields, second) == ({"tools": TOOLS}, Prompt(messages=HELLO))
    assert list(read(parquet({"time_s": 0.5, "isl": 20, "osl": 3})).data.prompts) == [20]


def test_parquets_bytes_are_text_if_they_can_be_and_an_image_is_never_lost():
    text, image = (Array([each], DataType.binary()) for each in ("Zürich".encode(), b"\x89PNG"))
    assert read(parquet(prompt=text)).data.prompts[0].text == "Zürich"
    with pytest.raises(BadInput, match="not given as a URL"):
        read(parquet(prompt=text, image=image))


@pytest.mark.parametrize("end", [b"", b"PAR1"])
def test_damaged_parquet_is_refused(end):
    with pytest.raises(BadInput, match="Parquet data is damaged"):
        read(parquet({"prompt": "Hello"})[:40] + end)
