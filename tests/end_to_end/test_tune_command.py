import json
import sys
from pathlib import Path

import pytest

from tests.support.commands import descendants_once, living, read_until, wait_for
from tests.support.emulators import EMULATOR
from tests.support.stack import on_postgres

QUICK = "--duration 1 --warmup 0.2 --prompt-tokens 8 --output-tokens 16"
CLIMB = f"tune --launch '{EMULATOR}' --strategy hill-climb {QUICK}"


@pytest.mark.slow
def test_the_climb_restarts_for_each_setting_and_finds_the_better_one(tailtuner):
    knobs = "--concurrency 8 --knob max_num_seqs=1,8 --start max_num_seqs=1"
    study = tailtuner.json(f"{CLIMB} {knobs} --slo e2e:p99<=5s", statuses=[98])
    baseline, best = study["baseline"], study["best"]
    assert (study["restarts"], baseline["knobs"]["max_num_seqs"], best["knobs"]["max_num_seqs"]) == (2, 1, 8)
    assert best["report"]["goodput_rps"] > 2 * baseline["report"]["goodput_rps"]
    assert (best["command"], study["source"]) == (f"{EMULATOR} --max-num-seqs 8", "simulated")


@pytest.mark.slow
def test_a_setting_that_will_not_start_costs_one_trial(tailtuner):
    knobs = "--concurrency 2 --knob max_num_seqs=2,9999 --start max_num_seqs=2"
    study = tailtuner.json(f"{CLIMB} {knobs} --slo e2e:p99<=5s", statuses=[98])
    assert [trial["state"] for trial in study["trials"]] == ["completed", "failed"]
    assert "must be at least max_num_seqs" in study["trials"][1]["error"]


@pytest.mark.slow
def test_a_load_process_that_is_killed_in_the_best_trial_does_not_change_the_answer(tailtuner, emulator_url):
    process = tailtuner.start(
        f"tune --url {emulator_url} --strategy grid {QUICK} --duration 2 --knob concurrency=1,8 "
        "--start concurrency=1 --slo e2e:p99<=5s --json"
    )
    read_until(process, "Trial 2: measuring")
    next(each for each in descendants_once(process, "benchmarks.load") if "benchmarks.load" in each.cmdline()).kill()
    study = json.loads(process.communicate()[0])
    assert (study["best"]["knobs"], study["best"]["number"]) == ({"concurrency": 8}, 2)
    assert "A load process ended early" in study["set_aside"][0]["error"]


@pytest.mark.slow
def test_when_nothing_meets_the_slo_there_is_no_best(tailtuner):
    result = tailtuner.run(f"{CLIMB} --knob concurrency=1,2 --slo e2e:p99<=1ms")
    assert (result.returncode, result.stdout.startswith("✗")) == (99, True)


def test_a_command_that_never_starts_ends_the_study_at_once(tailtuner):
    result = tailtuner.run(f"tune --launch '{EMULATOR} --typo' --slo e2e:p99<=1s --json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "unrecognized arguments: --typo" in result.stderr
    assert len(tailtuner.json("runs")["runs"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hang", "die"])
def test_a_server_that_fails_mid_trial_costs_that_trial_and_leaves_its_log(tailtuner, fault):
    launch = f"{sys.executable} {Path(__file__).parents[1]}/support/faulty_engine.py {fault} 4 serve"
    study = tailtuner.json(
        f"tune --launch '{launch}' --strategy grid {QUICK} --concurrency 8 --knob max_num_seqs=1,4,8 "
        "--start max_num_seqs=1 --slo e2e:p99<=5s --timeout 2 --live off",
        statuses=[98],
    )
    (failed,) = (trial for trial in study["trials"] if trial["state"] == "failed")
    assert (failed["knobs"]["max_num_seqs"], study["best"]["knobs"]["max_num_seqs"]) == (4, 8)
    assert f"made to {fault}" in failed["error"]


@on_postgres
@pytest.mark.slow
def test_auto_survives_sigkill_resumes_and_keeps_to_its_budget(tailtuner):
    process = tailtuner.start(
        f"tune --launch '{EMULATOR} --max-num-seqs 2 --api-key sk-kept' --knob concurrency=1..48 "
        "--knob max_num_seqs=1..48 --prompt-tokens 8 --output-tokens 16 --slo e2e:p99<=1s --budget 30"
    )
    read_until(process, "Trial 3: measuring")
    children = descendants_once(process, "benchmarks.load")
    process.kill()
    process.communicate()
    wait_for(lambda: not living(children), timeout_s=15)

    assert "keeps its own" in tailtuner.run("tune --resume 1 --rate 9").stderr
    study = tailtuner.json("tune --resume 1", statuses=[0, 98])
    assert [trial["number"] for trial in study["trials"]] == list(range(1, len(study["trials"]) + 1))
    assert [trial["run"] for trial in study["trials"][:2]] == [1, 2]
    assert (study["strategy"], study["state"], study["spent_s"] <= 31) == ("auto", "completed", True)
    assert study["best"]["report"]["goodput_rps"] > 3 * study["trials"][0]["report"]["throughput_rps"]
    assert tailtuner.json("tune --resume 1", statuses=[0, 98])["trials"] == study["trials"]


def test_a_flag_that_the_installed_engine_lacks_is_refused_before_any_start(tailtuner):
    result = tailtuner.run(f"{CLIMB} --declare block=--block-size --knob block=16,32 --concurrency 2 --slo e2e:p99<=1s")
    assert (result.returncode, tailtuner.json("runs")["runs"]) == (2, [])
    assert "has no flag --block-size" in result.stderr


@pytest.mark.slow
def test_it_tunes_for_energy_and_marks_a_knob_that_changes_output(tailtuner):
    study = tailtuner.json(
        f"tune --launch '{EMULATOR}' --goal energy --strategy grid --duration 3 --warmup 0.2 --output-tokens 8 "
        "--knob concurrency=16 --knob kv_cache_dtype=fp8 --start concurrency=1 --slo e2e:p99<=5s",
        statuses=[0, 98],
    )
    assert (
        study["gain"]["after"] == study["best"]["report"]["energy"]["joules_per_request"] < study["gain"]["before"] / 3
    )
    assert {"changes_output", "unconfirmed"} <= {warning["code"] for warning in study["warnings"]}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--goal energy", "--power-url"),
        ("--goal cost", "--price-per-hour"),
        ("--goal latency --knob rate=1..9", "at a given load"),
        ("--resume 1", "Give only --resume"),
    ],
)
def test_a_goal_that_cannot_be_pursued_says_what_it_needs(tailtuner, emulator_url, flags, said):
    result = tailtuner.run(f"tune --url {emulator_url} --slo e2e:p99<=1s {flags}")
    assert result.returncode == 2
    assert said in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("load", ["--rate 0.5", "--concurrency 64"])
def test_auto_copes_with_a_baseline_whose_first_window_is_nearly_empty(tailtuner, load):
    line = (
        f"tune --launch '{EMULATOR} --max-num-seqs 1' {load} --output-tokens 8 --slo e2e:p99<=5s --budget 25 --seed 1"
    )
    study = tailtuner.json(line, statuses=[0, 98])
    assert {trial["state"] for trial in study["trials"]} == {"completed"}
    assert study["best"]["report"]["goodput_rps"] > 1
