from tests.support.emulators import EMULATOR

QUICK = "--duration 1 --warmup 0.2 --prompt-tokens 8 --output-tokens 16"
CLIMB = f"tune --launch '{EMULATOR}' --strategy hill-climb {QUICK}"


def test_the_climb_restarts_for_each_setting_and_finds_the_better_one(tailtuner):
    knobs = "--concurrency 8 --knob max_num_seqs=1,8 --start max_num_seqs=1"
    study = tailtuner.json(f"{CLIMB} {knobs} --slo e2e:p99<=5s", statuses=[98])
    baseline, best = study["baseline"], study["best"]
    assert (study["restarts"], baseline["knobs"]["max_num_seqs"], best["knobs"]["max_num_seqs"]) == (2, 1, 8)
    assert best["report"]["goodput_rps"] > 2 * baseline["report"]["goodput_rps"]
    assert (best["command"], study["source"]) == (f"{EMULATOR} --max-num-seqs 8", "simulated")


def test_a_setting_that_will_not_start_costs_one_trial(tailtuner):
    knobs = "--concurrency 2 --knob max_num_seqs=2,9999 --start max_num_seqs=2"
    study = tailtuner.json(f"{CLIMB} {knobs} --slo e2e:p99<=5s", statuses=[98])
    assert [trial["state"] for trial in study["trials"]] == ["completed", "failed"]
    assert "must be at least max_num_seqs" in study["trials"][1]["error"]


def test_when_nothing_meets_the_slo_there_is_no_best(tailtuner):
    result = tailtuner.run(f"{CLIMB} --knob concurrency=1,2 --slo e2e:p99<=1ms")
    assert (result.returncode, result.stdout.startswith("✗")) == (99, True)


def test_a_command_that_never_starts_ends_the_study_at_once(tailtuner):
    result = tailtuner.run(f"tune --launch '{EMULATOR} --typo' --slo e2e:p99<=1s --json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "unrecognized arguments: --typo" in result.stderr
    assert len(tailtuner.json("runs")["runs"]) == 1
