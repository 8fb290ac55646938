from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    dependencies = [
        ("rollouts", "0005_choices"),
    ]

    operations = [
        migrations.AddField(
            model_name="proposal",
            name="wait_s",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="rollout",
            name="handover",
            field=console.core.database.fields.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="rollout",
            name="wait_s",
            field=models.FloatField(blank=True, null=True),
        ),
        migrations.AlterField(
            model_name="rollout",
            name="outcome",
            field=console.core.database.fields.CharField(
                blank=True,
                choices=[
                    ("promoted", "Promoted"),
                    ("rolled_back", "Rolled Back"),
                    ("paused", "Paused"),
                    ("revert_needed", "Revert Needed"),
                ],
                max_length=16,
            ),
        ),
    ]
