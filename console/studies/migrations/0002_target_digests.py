from typing import Any

from django.db import migrations

import console.core.database.fields


def _reopen_verdicts(apps: Any, schema_editor: Any) -> None:
    """A study that has not ended has shown neither that its best is the best, nor that nothing meets the SLO."""
    unfinished = apps.get_model("studies", "Study").objects.using(schema_editor.connection.alias)
    unfinished.exclude(state="completed").exclude(verdict="").update(verdict="inconclusive")


class Migration(migrations.Migration):
    dependencies = [("studies", "0001_squashed")]

    operations = [
        migrations.AddField("study", "target_digests", console.core.database.fields.JSONField(blank=True, null=True)),
        migrations.RunPython(_reopen_verdicts, migrations.RunPython.noop),
    ]
