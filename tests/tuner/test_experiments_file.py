import numpy as np
import pytest

from benchmarks.errors import BadInput
from tuner.experiments.file import parse_experiment

BASE = """format = 1
title = "T"
slo = "e2e:p99<=1s"
engine.token_ms = 10
traffic.rate_rps = 50
traffic.duration_s = 100
"""


def test_a_sweep_crosses_every_variant_but_one_that_sets_its_field():
    experiment = parse_experiment(
        BASE
        + """fleet = { replicas = 2, batching = "static" }
        sweep = { label = "K", policies.bins = [2, 4], traffic.scale = [1, 3] }
        variants = [{ name = "A" }, { name = "B", fleet.replicas = 5 }, { name = "C", policies.bins = 1 }]"""
    )
    designs = {each.name: each.design for each in experiment.variants}
    assert {name: (each.policies.bins, each.traffic.scale, each.fleet.replicas) for name, each in designs.items()} == {
        "A, K = 2": (2, 1, 2),
        "A, K = 4": (4, 3, 2),
        "B, K = 2": (2, 1, 5),
        "B, K = 4": (4, 3, 5),
        "C": (1, 1, 2),
    }
    assert designs["B, K = 2"].fleet.batching == "static"


def test_a_sweep_reaches_into_faults():
    experiment = parse_experiment(BASE + "fleet.faults = [{ from_s = 3 }]\nsweep.fleet.faults.slowness = [2, 3]")
    faults = [each.design.fleet.faults[0] for each in experiment.variants]
    assert [(fault.from_s, fault.slowness) for fault in faults] == [(3, 2), (3, 3)]


def test_a_file_saved_on_windows_reads_the_same():
    assert parse_experiment("\ufeff" + BASE.replace("\n", "\r\n")) == parse_experiment(BASE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fleet.replica = 3", "fleet.replica is not a known field. Did you mean replicas?"),
        ("polices.limit = 3", "Did you mean policies?"),
        ("settings.max_num_seq = 3", "Did you mean max_num_seqs?"),
        ('fleet.replicas = "3"', 'fleet.replicas is "3". Give a whole number.'),
        ("fleet.replicas = 0", "fleet.replicas is 0. Give a value from 1 to 10,000."),
        ("fleet.faults = [{ slowness = nan }]", "fleet.faults[0].slowness is nan"),
        ("[fleet.faults]\nslowness = 2", "fleet.faults is a table. Give a list of tables"),
        ('policies.router = "random"', 'Give one of "round-robin", "least-loaded", "latency", "prefix".'),
        ('policies.queue = "priority"', "policies.queue needs a limit"),
        ("engine.step_ms = 3", "exactly one of"),
        ('traffic.output_tokens = "many"', "traffic.output_tokens: 'many' is not a length"),
        ("traffic.scale = 1000", "traffic.rate_rps: The rate"),
        ("traffic.bursts = { every_s = 1, factor = 2 }", "traffic.bursts.for_s is missing"),
        ("traffic.bursts = { every_s = 1, for_s = 2, factor = 2 }", "traffic.bursts.for_s is 2"),
        ('traffic.cohorts = [{ name = "a", share = 1, prompt_tokens = 0 }]', "traffic.cohorts[0].prompt_tokens"),
        ("fan_out = 1000\ntraffic.scale = 20", "100,000,000 calls"),
        ("fan_out = " + "9" * 5000, "absurdly long"),
        ("about = " + "[" * 5000, "absurdly"),
        ("#" * 200_000, "at most 100,000"),
        ("about = no quotes", "line 7"),
        ("variants = [{ fan_out = 2 }]", "variants[0].name needs a name"),
        ('variants = [{ name = "A" }, { name = "A" }]', "Two variants are named “A”"),
        ('variants = [{ name = "A", fleet.replicaz = 2 }]', "In the variant “A”: fleet.replicaz is not a known field"),
        ("sweep.fan_out = 3", "sweep.fan_out is not a list"),
        ("sweep = { fan_out = [1, 2], seed = [1] }", "sweep.seed moves in step"),
        (f"sweep.seed = {list(range(201))}", "201 variants"),
        ('show.columns = ["e2e_p98"]', "Did you mean e2e_p9"),
        ('show.columns = ["violations@fast"]', "names no SLO"),
        ('show.charts = [{ figure = "utilisation", over_time = true }]', "Drop over_time"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_remedy(line, message):
    with pytest.raises(BadInput) as error:
        parse_experiment(BASE + line)
    assert message in str(error.value)


@pytest.mark.parametrize("title", ["👩\u200d💻 on call", "🫨", "می\u200cخواهم"])
def test_a_title_may_be_in_any_script(title):
    assert parse_experiment(BASE.replace('"T"', f'"{title}"')).title == title


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Start it with: format = 1"),
        ('format = "1"', 'format is "1". Write the bare whole number'),
        ("format = 2", "newer"),
        ("format = 1", "title"),
        (f'format = 1\ntitle = "{"x" * 201}"', "title has 201 characters"),
        ('format = 1\ntitle = "\\u001b[31m"', "control character U.001B"),
    ],
)
def test_a_file_starts_with_its_format_and_title(text, message):
    with pytest.raises(BadInput, match=message):
        parse_experiment(text)


def test_bursts_keep_the_mean_rate_and_cohorts_their_shares_and_lengths():
    text = """traffic.bursts = { every_s = 10, for_s = 2, factor = 4 }
    traffic.cohorts = [{ name = "a", share = 3 }, { name = "b", share = 1, output_tokens = 7 }]"""
    trace = parse_experiment(BASE + text).variants[0].design.traffic.generate(seed=1)[0].data
    phases_s = np.array(trace.starts_s) % 10
    assert len(trace) == pytest.approx(5000, rel=0.04)
    assert ((phases_s > 4) & (phases_s < 6)).mean() == pytest.approx(0.5, abs=0.03)
    assert {(trace.cohort_of(row), trace.outputs[row]) for row in range(len(trace))} == {("a", 64), ("b", 7)}
    assert (np.array(trace.outputs) == 7).mean() == pytest.approx(0.25, abs=0.02)
