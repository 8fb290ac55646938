"""A shift is promoted only once its replicas have been compared with the old."""

import time
from random import Random

import pytest
from django.utils import timezone

from benchmarks.slo import parse_slo
from console.gateways import jobs, services
from console.gateways.models import Gateway, Shift
from console.gateways.traffic import store_batch
from console.jobs.services import execute, submit
from console.targets.models import Target
from gateway.records import Record

SLO = ["e2e:p99<=2s"]


def records(count, typical_s, *, start_s, **fields):
    rng, usual = Random(count), {"ttft_s": 0.05, "prompt_tokens": 100, "output_tokens": 20, "estimated": False}
    return [
        Record(start_s=start_s + number / 1e5, e2e_s=typical_s * rng.uniform(0.9, 1.1), **usual | fields)
        for number in range(count)
    ]


@pytest.fixture
def shift_with(monkeypatch):
    """Each step sees its old and new requests. The old set had `earlier` before the shift."""

    def carry_out(percents, *, new_s, olds=1, old_count=400, earlier=400, is_old_stopped=False):
        gateway, url = Gateway.objects.create(name="chat"), "" if is_old_stopped else "http://127.0.0.1:1"
        blues = [Target.objects.create(name=f"blue-{number}", url=url) for number in range(olds)]
        services.set_members(gateway, blues)
        green = Target.objects.create(name="green", url="http://127.0.0.1:2")
        shift = Shift(**green.job_fields(), gateway=gateway, slo_specs=SLO, percents=percents, step_s=0.02)
        shift.started_at = timezone.now()
        submit(shift)
        shift.old_targets.set(blues)
        shift.new_targets.set([green])
        if earlier:
            store_batch(gateway, records(earlier, 0.5, start_s=shift.started_at.timestamp() - 0.05, set="main"))
        watch = jobs._Step.watch

        def watch_with_traffic(step):
            old = records(old_count * (shift.percent < 100), 0.5, start_s=time.time(), set="main")
            store_batch(gateway, old + records(500, new_s, start_s=time.time(), set=shift.set_name))
            return watch(step)

        monkeypatch.setattr(jobs._Step, "watch", watch_with_traffic)
        monkeypatch.setattr(jobs, "_POLL_S", 0.01)
        execute(shift)
        return shift.row().get()

    return carry_out


@pytest.mark.parametrize(
    ("percents", "options", "outcome"),
    [
        ([50, 100], {"new_s": 0.5, "earlier": 0}, "promoted"),
        ([50, 100], {"new_s": 1.0}, "rolled_back"),
        ([100], {"new_s": 0.5}, "promoted"),
        ([100], {"new_s": 1.0}, "rolled_back"),
        ([75, 100], {"new_s": 1.0}, "rolled_back"),
        ([50, 100], {"new_s": 1.0, "old_count": 0}, "rolled_back"),
        ([100], {"new_s": 0.5, "earlier": 3}, "paused"),
        ([50, 100], {"new_s": 0.5, "olds": 4, "earlier": 0}, "promoted"),
        ([50, 100], {"new_s": 1.0, "olds": 4}, "paused"),
        ([100], {"new_s": 1.0, "earlier": 0, "is_old_stopped": True}, "promoted"),
    ],
)
def test_a_shift_is_promoted_only_after_a_comparison(shift_with, percents, options, outcome):
    shift = shift_with(percents, **options)
    assert (shift.outcome, shift.error) == (outcome, "")
    assert ("no step could compare" in shift.reason) == (outcome == "paused")


@pytest.mark.slow
def test_a_step_that_ends_early_because_it_is_failing_now_does_not_pass_on_its_past():
    new = records(140_000, 0.5, start_s=0) + records(1100, 3, start_s=2)
    step = jobs.judge_step([], new, parse_slo(SLO), look=0, is_last=True, is_comparable=False)
    assert step["result"] == "missed"
