import pytest

from benchmarks.errors import BadInput
from benchmarks.slo import METRIC_LABELS, Objective, parse_slo
from benchmarks.units import format_digits, format_share, parse_duration_s


@pytest.mark.parametrize("spec", ["e2e:p99<=1.2s", "E2E : P99 ≤ 1200 ms", "e2e:p99<=1.2", "e2e:p99<0.02m"])
def test_an_objective_reads_the_same_however_it_is_typed(spec):
    assert parse_slo([spec]) == (Objective(metric="e2e", percentile=99, limit_s=1.2),)


@pytest.mark.parametrize("spec", ["ttft:p99.9<=300ms", "e2e:p95<=5s@1..256", "e2e_per_token:p50<=40ms@257.."])
def test_an_objective_prints_as_it_was_written(spec):
    assert str(parse_slo([spec])[0]) == spec


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("fast", "such as e2e:p99<=1.2s"),
        ("latency:p99<=1s", "ttft, tpot, e2e"),
        ("e2e:p100<=1s", "p1 to p99.999"),
        ("e2e:p99<=0", "nothing can meet"),
        ("tpot:p99<=30", "p99 TPOT has no unit. Write 30ms or 30s"),
        ("max_itl:p99<=50@1..64", "no unit"),
        ("e2e:p99<=soon", "not a duration"),
        ("e2e:p99<=1s@9..3", "smaller number first"),
    ],
)
def test_a_bad_objective_says_how_to_write_one(spec, said):
    with pytest.raises(BadInput, match=said):
        parse_slo([spec])


@pytest.mark.parametrize("metric", METRIC_LABELS)
def test_a_limit_with_no_unit_is_seconds_only_if_it_is_too_small_for_milliseconds(metric):
    assert parse_slo([f"{metric}:p99<=2"])[0].limit_s == 2
    with pytest.raises(BadInput, match="Write 100ms or 100s"):
        parse_slo([f"{metric}:p99<=100"])


def test_durations_take_units():
    assert [parse_duration_s(text) for text in ("30", "90s", "15m", "2h", "250ms")] == [30, 90, 900, 7200, 0.25]


def test_a_share_is_never_rounded_up_to_perfect():
    assert (format_share(0.999999), format_share(0.99), format_share(1)) == ("99.99%", "99%", "100%")


def test_a_figure_rounded_to_a_few_digits_has_no_exponent():
    written = [format_digits(number, 3) for number in (0.01234, 7.0, 999.6, 1234.5, 12_345_678)]
    assert written == ["0.0123", "7", "1,000", "1,230", "12,300,000"]


def test_a_preset_stands_for_its_objectives_and_mixes_with_others():
    slo = parse_slo(["MLPerf-8B-interactive, max_itl:p99<=1s"])
    assert list(map(str, slo)) == ["ttft:p99<=500ms", "tpot:p99<=30ms", "max_itl:p99<=1s"]
    with pytest.raises(BadInput, match="mlperf-70b-server"):
        parse_slo(["mlperf-70b"])
