import io
import json

import pytest

from benchmarks.errors import BadInput
from benchmarks.files.workload_files import read_workload_file
from benchmarks.workloads.data import Prompt

HELLO = [{"role": "user", "content": "Hello"}]


def read(text, **arguments):
    return read_workload_file(io.BytesIO(text.encode()), **arguments)


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": "Hello", "max_tokens": 7},
        {"Text": "Hello", "output_tokens": "7", "timestamp": 3},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}], "max_tokens": 7.0},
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
    image = json.dumps({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})
    file = read('{"prompt": "a", "cohort": "chat"}\n' * 3 + f'{{"prompt": " "}}\n{image}\n{{"prompt": "cut')
    assert [prompt.cohort for prompt in file.data.prompts] == ["chat"] * 3
    assert [(skip["reason"], skip["first_line"]) for skip in file.skipped] == [
        ("the prompt is empty", 4),
        ("the prompt holds something other than text", 5),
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
