import os

import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command, parse_command
from benchmarks.engines.deployment import deployment_forms
from benchmarks.launchers.engine_flags import installed_flags
from benchmarks.launchers.local import LocalLauncher
from benchmarks.servers.discovery import discover
from tests.support.real_vllm import vllm_command, vllm_program

pytestmark = [
    pytest.mark.real_vllm,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not vllm_program(), reason="TAILTUNER_TEST_VLLM names no vllm; see docs/development.md"),
]


def test_a_study_changes_a_knob_of_the_real_server_and_measures_both_settings(tailtuner):
    study = tailtuner.json(
        "tune --strategy hill-climb --knob max_num_seqs=1,8 --start max_num_seqs=1 --concurrency 8 --slo e2e:p99<=60s "
        "--prompt-tokens 100 --output-tokens 16 --duration 12 --warmup 4 --launch",
        vllm_command() + " --api-key sk-for-the-test",
        statuses=[0, 98],
        timeout_s=1100,
    )
    one, eight = (trial["report"] for trial in study["trials"])
    assert (study["restarts"], study["source"], study["best"]["knobs"]["max_num_seqs"]) == (2, "measured", 8)
    for report in (one, eight):
        count = report["requests"]["sent"]
        assert (report["errors"], report["output_tokens"]) == ([], 16 * count)
        assert report["prompt_tokens"] == pytest.approx(100 * count, rel=0.02)
        assert (report["server"]["engine"], report["server"]["context_tokens"]) == ("vllm", 512)
        assert report["server"]["settings"]["max_num_seqs"] == report["server_metrics"]["running_max"]
    # One at a time, a request spends most of its life in the queue, however fast the machine is today.
    assert one["ttft_ms"]["p50"] / one["e2e_ms"]["p50"] > 0.75 > eight["ttft_ms"]["p50"] / eight["e2e_ms"]["p50"]


def test_the_real_server_reads_our_config_file_and_lists_its_flags(tmp_path):
    knobs = {"max_num_seqs": 7, "spec_width": 2, "prefix_caching": False}
    command = VLLM.apply(parse_command(vllm_command())[0], knobs)
    flags = installed_flags(VLLM, list(command.argv), os.environ | command.env, lambda: False)
    assert {knob.flag for knob in VLLM.knobs} <= flags

    (config := tmp_path / "winner.yaml").write_text(deployment_forms(command)["vllm_config"])
    from_file = Command((*command.argv[: command.argv.index("serve") + 1], "--config", str(config)), command.env)
    launcher = LocalLauncher(engine=VLLM, command=from_file, start_timeout_s=600)
    try:
        assert discover(launcher.start({}, lambda: False)).settings.items() >= knobs.items()
    finally:
        launcher.stop()


def test_a_bad_change_to_the_real_server_is_rolled_back(tailtuner):
    tailtuner.json("target add real --set max_num_seqs=16 --launch", vllm_command())
    # One at a time, a first token waits for seven whole replies; in a batch, for no more than seven short prompts.
    result = tailtuner.json(
        "rollout --target real --set max_num_seqs=1 --slo ttft:p50<=1.5s --concurrency 8 --prompt-tokens 32 "
        "--output-tokens 48 --requests 24 --warmup 0",
        statuses=[99],
        timeout_s=1100,
    )
    assert (result["outcome"], result["source"], len(result["outages_s"])) == ("rolled_back", "measured", 2)
    assert "missed the SLO" in result["reason"]
    assert result["looks"][0]["ttft_ms"]["p50"] > result["before"]["ttft_ms"]["p50"]
    assert discover(Endpoint(url=result["url"])).settings["max_num_seqs"] == result["knobs"]["max_num_seqs"] == 16
