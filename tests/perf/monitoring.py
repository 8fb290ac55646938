"""Monitoring 200 targets that each have 30 days of history, on SQLite and on PostgreSQL."""

import json
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.engines.catalog import VLLM
from benchmarks.monitoring.histograms import Histogram, Tally
from tests.support.commands import Tailtuner
from tests.support.emulators import running_emulator
from tests.support.stack import Postgres

TARGETS = 200
_MEDIANS = {"ttft": 0.15, "tpot": 0.02, "e2e": 2, "queue": 0.05, "prefill": 0.1, "decode": 1.8}
_MEDIANS |= {"prompt_tokens": 500, "output_tokens": 100}
_INSIDE = "import sys; sys.path.insert(0, {root!r}); from tests.perf.monitoring import inside; inside({url!r})"


def measure():
    with running_emulator() as url, Postgres() as postgres:
        for name, database_url in (("SQLite", ""), ("PostgreSQL", postgres.new_database())):
            with tempfile.TemporaryDirectory() as folder:
                script = _INSIDE.format(root=str(Path(__file__).parents[2]), url=url)
                done = Tailtuner(Path(folder) / "home", database_url=database_url).run(
                    "shell -c", script, timeout_s=900
                )
            assert done.returncode == 0, done.stderr
            seen = json.loads(done.stdout.splitlines()[-1])
            yield f"{name}, stored", f"{seen['rows']:,} rows, {seen['megabytes']:.0f} MB with indexes", "", None
            spent = f"{seen['round_s']:.1f} s, {seen['round_cpu_s']:.1f} s of CPU"
            yield f"{name}, reading every target once", spent, "15 s", seen["round_s"] < 15
            for page, took_ms in seen["pages_ms"].items():
                yield f"{name}, {page}", f"{took_ms:.0f} ms", "200 ms", took_ms < 200
            yield f"{name}, /metrics", f"{seen['metrics_ms']:.0f} ms", "", None


def inside(url):
    """Runs in `tailtuner shell`."""
    from django.db import connection
    from django.test import Client

    from console.accounts.roles import Role
    from console.accounts.services import add_user
    from console.monitoring.models import Status, Total
    from console.monitoring.reader import Reader

    first = _fill(url)
    reader = Reader(["default"])
    for _ in range(2):  # The first round only notes the counters.
        Status.objects.update(due_s=0)
        began_s, cpu_s = time.perf_counter(), time.process_time()
        while Status.objects.filter(due_s=0).exists():
            for _ in range(reader.start_due()):
                reader.record_next(timeout_s=60)
    seen = {"round_s": time.perf_counter() - began_s, "round_cpu_s": time.process_time() - cpu_s}
    assert not Status.objects.exclude(problem="").exists()
    client = Client(headers={"host": "localhost"})
    client.force_login(add_user("operator", role=Role.OPERATOR, password=None))
    page = first.get_absolute_url()
    paths = {"home": "/", "an hour's charts": page, "30 days' charts": f"{page}?range=30d"}
    seen["pages_ms"] = {
        name: statistics.median(_took_ms(client, path) for _ in range(7)) for name, path in paths.items()
    }
    seen["metrics_ms"] = _took_ms(client, "/metrics")
    with connection.cursor() as cursor:
        sqlite = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"
        cursor.execute(sqlite if connection.vendor == "sqlite" else "SELECT pg_database_size(current_database())")
        print(json.dumps(seen | {"megabytes": cursor.fetchone()[0] / 1e6, "rows": Total.objects.count()}))


def _took_ms(client, path):
    began_s = time.perf_counter()
    assert client.get(path).status_code == 200
    return (time.perf_counter() - began_s) * 1000


def _fill(url):
    """One history is stored and thinned as a reader would, at 20 req/s, and then copied. It misses its SLO lately."""
    from django.db import transaction

    from console.monitoring.history import store_totals
    from console.monitoring.models import Status, Total
    from console.monitoring.services import save_monitor
    from console.targets.models import Target

    now_s, rng, totals = time.time(), np.random.default_rng(1), Tally()
    ages_s = [*range(31 * 86_400, 93_600, -3600), *range(93_600, 7800, -300), *range(7800, 0, -15)]
    with transaction.atomic():
        targets = [Target.objects.create(name=f"target {number}", url=url) for number in range(TARGETS)]
        settings = {"slo": ["e2e:p99<=20s", "ttft:p95<=1s"], "rules": ["p95>20s"], "stages": ["queue<=1s"]}
        first, *others = (save_monitor(each, **settings) for each in targets)
        status = Status.objects.get(pk=first.pk)
        for earlier_s, age_s in pairwise(ages_s):
            totals += _traffic(rng, earlier_s - age_s, slowness=5 if age_s < 1200 else 1)
            status.totals = totals.encode()
            store_totals(status, now_s - age_s)
        rows = list(Total.objects.values("at_s", "step_s", "data"))
        for monitor in others:
            Total.objects.bulk_create(Total(monitor=monitor, **row) for row in rows)
        status.save()
        Status.objects.update(totals=status.totals, began_s=now_s - ages_s[0], memory=status.memory)
    return first


def _traffic(rng, span_s, *, slowness):
    histograms, lengths = {}, [step * 10**zeros for zeros in range(5) for step in (1, 2, 5)]
    for key, median in _MEDIANS.items():
        bounds = np.array([0, *VLLM.metrics.usual_bounds.get(key, lengths), np.inf])
        values = rng.lognormal(np.log(median * slowness), 0.9, 20 * span_s)
        counts = zip(pairwise(bounds.tolist()), np.histogram(values, bounds)[0].tolist(), strict=True)
        histograms[key] = Histogram({bucket: count for bucket, count in counts if count}, float(values.sum()))
    return Tally(histograms=histograms, seen_s=float(span_s))
