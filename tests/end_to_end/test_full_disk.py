import resource

import pytest

from tests.support.commands import read_until, wait_for
from tests.support.emulators import EMULATOR


@pytest.mark.slow
def test_a_disk_that_takes_no_more_ends_a_benchmark_with_one_sentence_and_keeps_its_records(tailtuner):
    tailtuner.env["TAILTUNER_LEASE_S"] = "8"
    process = tailtuner.start("bench --concurrency 8 --duration 90s --warmup 0s --launch", EMULATOR)
    read_until(process, "Measuring")
    wait_for(lambda: len(tailtuner.run("export 1").stdout.splitlines()) > 10)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said, len(said) < 2000) == (1, False, True), said
    assert "that its disk has room. What Run 1 had stored is kept." in said
    (run,) = tailtuner.json("runs")["runs"]
    assert (run["state"], len(tailtuner.run("export 1").stdout.splitlines()) > 10) == ("failed", True)
