from statistics import median

import numpy as np
import pytest

from benchmarks.workloads.data import Trace
from benchmarks.workloads.spec import Load, Workload
from tests.support.real_runs import cpu_sweep, gpu_run
from tests.support.twin_runs import simulated
from tuner.engine.profiles import NO_KV_LIMIT
from tuner.twin.fit import fit_twin

pytestmark = pytest.mark.shared_data


@pytest.mark.parametrize("knobs_are_given", [False, True])
@pytest.mark.parametrize(("name", "kv_tokens"), [("rtx4090", 41_408), ("rtxpro6000", NO_KV_LIMIT)])
def test_a_real_gpu_run_is_reproduced_by_the_simulator(shared, name, kv_tokens, knobs_are_given):
    run, knobs = gpu_run(shared / f"data/vllm-runs/{name}-llama-3.1-8b")
    twin, records = fit_twin([run], given=knobs if knobs_are_given else {}), run.records
    assert twin.settings.max_num_seqs == knobs["max_num_seqs"]
    assert twin.profile.kv_tokens == pytest.approx(kv_tokens, rel=0.03)
    lengths = {column: records[column].tobytes() for column in ("prompt_tokens", "output_tokens")}
    trace = Workload(data=Trace(start_s=records["due_s"].tobytes(), **lengths))
    replayed, _ = simulated(twin.profile, twin.settings, trace, Load())
    for metric in ("ttft", "tpot", "e2e"):
        ours, real = (np.percentile(each.latency_s(metric), [50, 99]) for each in (replayed, records))
        assert ours == pytest.approx(real, rel=0.04)


def test_cells_measured_in_one_spell_of_the_cpu_server_predict_one_another(shared):
    twin = fit_twin([run for (places, _), run in cpu_sweep(shared).items() if places == 16])
    assert median(abs(check.figures[0].error) for check in twin.held_out) < 0.15
