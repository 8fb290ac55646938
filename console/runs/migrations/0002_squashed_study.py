"""Runs and studies refer to each other, so this column comes after both tables."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    replaces = [("runs", "0002_initial")]

    dependencies = [
        ("runs", "0001_squashed"),
        ("studies", "0001_squashed"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="study",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="trials",
                to="studies.study",
            ),
        ),
    ]
