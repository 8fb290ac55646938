import io
import json

import pytest

from benchmarks.files.description import describe
from benchmarks.files.workload_files import read_workload_file

MOONCAKE = (
    '{"timestamp": 0, "input_length": 600, "output_length": 10, "hash_ids": [0, 1]}\n'
    '{"timestamp": 500, "input_length": 1000, "output_length": 20, "hash_ids": [0, 2]}\n'
    '{"timestamp": 2000, "input_length": 600, "output_length": 30, "hash_ids": [0, 1]}\n'
)


def described(text):
    return describe(read_workload_file(io.BytesIO(text.encode())))


def test_a_steady_trace_is_not_drawn_above_its_busiest_second():
    rows = "".join(f"{index // 4 * 0.4:.1f},8,4\n" for index in range(688))
    figures = described(f"start_s,prompt_tokens,output_tokens\n{rows}")
    assert max(figures["charts"]["rate"]["rps"]) == figures["peak_rate_rps"] == 12
    assert figures["charts"]["rate"]["time_s"] == list(range(68))


def test_a_trace_is_described_by_rate_burstiness_and_lengths():
    figures = described(MOONCAKE)
    expected = {
        "requests": 3,
        "skipped": 0,
        "duration_s": 2,
        "prompt_tokens": 2200,
        "output_tokens": 60,
        "rate_rps": 1,
        "peak_rate_rps": 2,
        "burstiness_cv": 0.5,
        "longest_gap_s": 1.5,
        "output_lengths": {"p50": 20, "p95": 30, "p99": 30, "max": 30},
        "prompt_chars": None,
        "prefix_reuse": (512 + 600) / 2200,
    }
    assert {key: figures[key] for key in expected} == expected
    assert figures["charts"]["rate"] == {"time_s": [0, 1], "rps": [2, 1]}
    lengths = figures["charts"]["prompt_lengths"]
    assert (lengths["edges"][0], lengths["counts"][0], lengths["counts"][-1]) == (600, 2, 1)
    assert len(lengths["edges"]) == len(lengths["counts"]) + 1


def test_one_request_has_no_rate():
    figures = described("t,in,out\n5,1,1\n")
    assert [figures["rate_rps"], figures["burstiness_cv"], figures["charts"]["rate"]] == [None] * 3


def test_prompts_have_characters_but_no_token_counts():
    figures = described("Hello\nHi\n")
    assert figures.keys() == described(MOONCAKE).keys()
    assert figures["prompt_chars"] == {"p50": 2, "p95": 5, "p99": 5, "max": 5}
    assert [figures[key] for key in ("duration_s", "prompt_tokens", "output_tokens", "output_lengths")] == [None] * 4


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("AzureLLMInferenceTrace_code.csv", ["Azure", 8819, 0, 3435.948056, 18_059_974, 245_896]),
        ("mooncake_conversation_first2000.jsonl", ["Mooncake", 2000, 0, 669, 27_441_774, 704_602]),
        ("burstgpt_1_first30.csv", ["BurstGPT", 29, 1, 2288, 17_722, 10_280]),
        ("burstgpt_3_first4.csv", ["BurstGPT", 4, 0, 144, 3656, 776]),
    ],
)
def test_public_traces_have_their_published_totals(shared, name, expected):
    figures = describe(read_workload_file(shared / "data/traces" / name))
    keys = ("format", "requests", "skipped", "duration_s", "prompt_tokens", "output_tokens")
    assert [figures[key] for key in keys] == expected
    assert len(figures["charts"]["rate"]["rps"]) <= 300


def test_the_command_prints_a_summary_or_json(tailtuner, tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(MOONCAKE + "{cut")
    text = tailtuner.run("workload", str(path)).stdout
    assert "3 requests over 2 s (Mooncake)" in text
    assert "Skipped 1, first at line 4: the line is not valid JSON" in text
    figures = json.loads(tailtuner.run("workload", str(path), "--json", "--time-unit", "us").stdout)
    assert (figures["duration_s"], "charts" in figures) == (0.002, False)
