from importlib import import_module
from types import SimpleNamespace

from django.apps import apps
from django.db import connection

from console.runs.models import Run

separate_cut_off = import_module("console.runs.migrations.0003_cut_off_is_not_failed").separate_cut_off


def test_an_upgrade_takes_the_requests_that_were_cut_off_out_of_the_stored_failures(queue_run):
    stopped, without_report = queue_run(), queue_run()
    errors = [{"kind": "unfinished", "count": 8}, {"kind": "http_500", "count": 2}]
    stopped.row().update(
        report={"requests": {"sent": 135, "ok": 125, "failed": 10, "unfinished": 8}, "errors": errors},
        charts={"timeline": [{"errors": 1}, {"errors": 4}, {"errors": 5}]},
    )
    for _ in range(2):
        separate_cut_off(apps, SimpleNamespace(connection=connection))
    run = Run.objects.get(pk=stopped.pk)
    assert run.report == {"requests": {"sent": 135, "ok": 125, "failed": 2, "unfinished": 8}, "errors": errors[1:]}
    assert [point["errors"] for point in run.charts["timeline"]] == [1, 1, 0]
    assert Run.objects.get(pk=without_report.pk).report is None
