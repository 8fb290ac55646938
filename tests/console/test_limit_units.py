"""A limit with no unit, by every way in. The forms' own case is in test_made_in_place.py."""

import pytest

from benchmarks.errors import BadInput
from console.cli import main
from console.monitoring.models import Monitor
from console.monitoring.services import save_monitor
from console.runs.models import Run
from console.slos.models import StoredSlo
from tests.console.test_settings_file import load


@pytest.mark.parametrize(
    "command",
    [
        "bench --target emulated --rate 1",
        "tune --target emulated",
        "simulate --profile demo --rate 1",
        "monitor set emulated",
        "gateway --export nginx --upstream 127.0.0.1:9 --limit 1",
    ],
)
def test_a_command_refuses_a_limit_that_may_be_milliseconds(target, capsys, command):
    assert main.run([*command.split(), "--slo", "ttft:p99<=500"]) == 2
    assert "Write 500ms or 500s." in capsys.readouterr().err
    assert (Run.objects.exists(), Monitor.objects.exists()) == (False, False)


@pytest.mark.parametrize("given", [{"rules": ["ttft p99 above 500 for 2m"]}, {"composite": "e2e:p99<=500"}])
def test_so_does_a_monitors_rule_or_composite(target, given):
    with pytest.raises(BadInput, match="Write 500ms or 500s"):
        save_monitor(target, slo=["e2e:p99<=2s"], **given)


def test_a_settings_file_keeps_its_seconds(target):
    load("""
slos:
  slow: [e2e:p99<=120, ttft:p95<=30@1..64, tpot:p99<=50 ms]
monitors:
  emulated:
    slo: [e2e:p99<=90]
    rules: [e2e p95 above 100 over 5m, p99 > 200 seconds]
""")
    monitor = Monitor.objects.get()
    assert StoredSlo.objects.get().objectives.split() == ["e2e:p99<=120s", "ttft:p95<=30s@1..64", "tpot:p99<=50ms"]
    assert monitor.objectives == "e2e:p99<=90s"
    assert [rule.split()[0] for rule in monitor.rules.splitlines()] == ["e2e:p95>100s", "e2e:p99>200s"]
