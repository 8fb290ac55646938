import os
import shutil

import pytest

from benchmarks.engines.catalog import LLAMA_CPP
from benchmarks.engines.command import parse_command
from benchmarks.launchers.engine_flags import installed_flags
from benchmarks.launchers.local import LocalLauncher
from tests.support.tiny_gguf import write_tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH"),
]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")
    return f"llama-server -m {model} --alias tiny -t 1 -np 1 -c 2048"


def test_a_study_tunes_the_real_server_and_reports_its_metrics(tailtuner, command):
    study = tailtuner.json(
        "tune --engine llama.cpp --strategy grid --knob max_num_seqs=1,4,8 --concurrency 8 --slo e2e:p90<=60s "
        "--prompt-tokens 256 --output-tokens 32 --duration 4 --warmup 1 --api-key sk-for-the-test --launch",
        command,
        statuses=[0, 98],
    )
    one, four, eight = sorted(study["trials"], key=lambda trial: trial["knobs"]["max_num_seqs"])
    assert "context of 256" in eight["error"]  # Its slots share the context, which costs that trial only.
    for slots, report in ((1, one["report"]), (4, four["report"])):
        count, server, metrics = report["requests"]["sent"], report["server"], report["server_metrics"]
        assert (report["errors"], report["output_tokens"]) == ([], 32 * count)
        assert report["prompt_tokens"] == pytest.approx(256 * count, rel=0.05)
        assert (server["engine"], server["settings"], bool(server["version"])) == (
            "llama.cpp",
            {"max_num_seqs": slots},
            True,
        )
        assert (metrics["running_max"], metrics["waiting_max"] > 0) == (slots, True)
    assert study["best"]["command"].count("--parallel") == 1
    assert "-np" not in study["best"]["command"].split()


def test_the_real_server_takes_every_knob_and_is_recognised_when_attached(tailtuner, command):
    parsed = parse_command(command)[0]
    flags = installed_flags(LLAMA_CPP, list(parsed.argv), os.environ, lambda: False)
    assert {knob.flag for knob in LLAMA_CPP.knobs} <= flags

    launcher = LocalLauncher(engine=LLAMA_CPP, command=parsed, start_timeout_s=120)
    knobs = {"max_num_seqs": 2, "max_num_batched_tokens": 256, "spec_width": 3, "prefix_caching": False}
    try:
        url = launcher.start(knobs, lambda: False).url
        report = tailtuner.json(f"bench --url {url} --concurrency 2 --requests 6 --warmup 0 --output-tokens 8")
    finally:
        launcher.stop()
    assert (report["server"]["engine"], report["output_tokens"]) == ("llama.cpp", 48)
