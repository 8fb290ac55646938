"""Targets from before settings were kept begin their history with those that they have."""

from typing import Any

from django.db import migrations


def note_first_settings(apps: Any, schema_editor: Any) -> None:
    database, setting = schema_editor.connection.alias, apps.get_model("serving", "Setting")
    for target in apps.get_model("targets", "Target").objects.using(database).filter(command__isnull=False):
        setting.objects.using(database).create(target=target, knobs=target.knobs, why="In force at an upgrade")


class Migration(migrations.Migration):
    dependencies = [("serving", "0001_serving")]
    operations = [migrations.RunPython(note_first_settings, migrations.RunPython.noop)]
