"""Searching and sorting a list of 30,000 runs, on SQLite and on PostgreSQL."""

import statistics
import tempfile
from pathlib import Path

import httpx

from tests.support.commands import Tailtuner
from tests.support.emulators import running_emulator
from tests.support.stack import Postgres

RUNS = 30_000
_ROOT = Path(__file__).parents[2]
# Real runs differ in their time and figures, so a search cannot work those out once for all.
_FILL = """
import sys
sys.path.insert(0, {root!r})
from datetime import timedelta
from django.db import transaction
from console.runs.models import Run
from tests.support.crowding import Crowd
Crowd({url!r}).add_targets(1)
listed = Run.objects.filter(study=None)
run = listed.filter(target__name="target 1").first()
created_at, report, spec = run.created_at, run.report, run.target_snapshot
with transaction.atomic():
    for number in range(listed.count(), {count}):
        run.pk, run.created_at = None, created_at - timedelta(minutes=number)
        run.ended_at = run.created_at
        run.target_snapshot = spec | dict(name=f"target {{number % 200}}")
        run.report = report | dict(goodput_rps=number / 100, e2e_ms=report["e2e_ms"] | dict(p99=number / 10))
        run.save()
"""


def measure():
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres, running_emulator() as emulator_url:
        for name, env in (("SQLite", {}), ("PostgreSQL", {"DATABASE_URL": postgres.url})):
            tailtuner = Tailtuner(Path(folder) / name)
            tailtuner.env |= env
            script = _FILL.format(root=str(_ROOT), url=emulator_url, count=RUNS)
            filled = tailtuner.run("shell -v0 -c", script, timeout_s=900)
            assert filled.returncode == 0, filled.stderr
            try:
                yield from ((f"{name}: {what}", *figures) for what, *figures in _searches(tailtuner))
            finally:
                tailtuner.end_all()


def _searches(tailtuner):
    _, url = tailtuner.web()
    with httpx.Client(base_url=url, trust_env=False, timeout=60, follow_redirects=True) as client:

        def answer_ms(query, shown):
            answer = client.get(f"/runs/?{query}")
            assert shown in answer.text
            return answer.elapsed.total_seconds() * 1000

        client.get(tailtuner.login_link(url))
        yield f"a process's first search of {RUNS:,} runs", f"{answer_ms('q=none', 'Nothing matches'):.0f} ms", "", None
        for query, shown in (("q=Run+20004", "/runs/20004/"), ("q=closed+loop", "page=2"), ("sort=target", "page=2")):
            median_ms = statistics.median(answer_ms(query, shown) for _ in range(5))
            yield f"{RUNS:,} runs, with {query}", f"{median_ms:.0f} ms", "1 s", median_ms <= 1000
