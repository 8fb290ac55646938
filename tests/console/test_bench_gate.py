from argparse import Namespace

import numpy as np
import pytest

from benchmarks.errors import BadInput
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import summarise
from benchmarks.workloads.spec import Load
from console.cli import output
from console.cli.bench import check_gate, finish_bench


def report(number, failing_share):
    rng, count = np.random.default_rng(number), 300
    records = Records.from_columns(
        due_s=np.sort(rng.uniform(0, 30, count)),
        ttft_s=np.full(count, 0.05),
        e2e_s=rng.uniform(0.2, 0.3, count),
        prompt_tokens=np.full(count, 8),
        output_tokens=np.full(count, 8),
        labels=("", "http_500"),
        status=rng.permutation(count) < failing_share * count,
    )
    load = Load(rate_rps=10, duration_s=30, warmup_s=0)
    return {"run": number} | summarise(records, load=load, slo=(), conditions=Conditions(source="measured"))


@pytest.mark.parametrize(
    ("before", "after", "found"),
    [(0, 0.1, "Failed requests rose"), (0, 0.003, "No worse"), (0.1, 0.1, "No worse")],
)
def test_more_failures_are_a_regression_even_without_an_slo(monkeypatch, before, after, found):
    printed = []
    monkeypatch.setattr(output, "print_json", printed.append)
    options = Namespace(junit=None, markdown=None, json=True)
    status = finish_bench(options, report(2, after), report(1, before), was_stopped=False)
    assert found in printed[0]["regression"]["summary"]
    assert status == (0 if found == "No worse" else 99)


def test_a_file_for_ci_may_not_share_standard_output_with_the_report():
    with pytest.raises(BadInput, match="Standard output has the report"):
        check_gate(Namespace(junit="-", markdown=None, baseline=None), None)
