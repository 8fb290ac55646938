"""Stored reports and charts counted the requests that a stop had cut off as failures."""

from typing import Any

from django.db import migrations


def separate_cut_off(apps: Any, schema_editor: Any) -> None:
    runs = apps.get_model("runs", "Run").objects.using(schema_editor.connection.alias)
    reports = runs.values_list("pk", "report").iterator()
    for pk in [pk for pk, report in reports if report and report["requests"]["unfinished"]]:
        report, charts = runs.values_list("report", "charts").get(pk=pk)
        requests = report["requests"]
        left = requests["failed"] - (requests["sent"] - requests["ok"] - requests["unfinished"])
        requests["failed"] -= left
        report["errors"] = [error for error in report["errors"] if error["kind"] != "unfinished"]
        for point in reversed((charts or {}).get("timeline", [])):  # They ended last, at the stop.
            point["errors"], left = max(point["errors"] - left, 0), max(left - point["errors"], 0)
        runs.filter(pk=pk).update(report=report, charts=charts)


class Migration(migrations.Migration):
    dependencies = [("runs", "0002_squashed_study")]

    operations = [migrations.RunPython(separate_cut_off, migrations.RunPython.noop)]
