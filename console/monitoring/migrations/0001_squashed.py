import time

import django.db.models.deletion
from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("monitoring", "0001_initial")]

    dependencies = [
        ("slos", "0001_squashed"),
        ("targets", "0001_squashed"),
    ]

    operations = [
        migrations.CreateModel(
            name="Monitor",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("objectives", models.TextField()),
                (
                    "source",
                    console.core.database.fields.CharField(
                        choices=[
                            ("scrape", "The server's own /metrics"),
                            ("prometheus", "A Prometheus"),
                            ("gateway", "A gateway's record of each request"),
                        ],
                        default="scrape",
                        max_length=16,
                    ),
                ),
                ("prometheus_url", console.core.database.fields.CharField(blank=True, max_length=500)),
                ("sealed_secrets", models.TextField(blank=True)),
                ("selector", models.TextField(blank=True)),
                ("probe", models.BooleanField(default=False)),
                ("rules", models.TextField(blank=True)),
                ("stages", models.TextField(blank=True)),
                ("composite", console.core.database.fields.CharField(blank=True, max_length=100)),
                (
                    "stored_slo",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="slos.storedslo",
                    ),
                ),
                (
                    "target",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="monitor", to="targets.target"
                    ),
                ),
            ],
            options={
                "ordering": ["target__name"],
            },
        ),
        migrations.CreateModel(
            name="Status",
            fields=[
                (
                    "monitor",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="status",
                        serialize=False,
                        to="monitoring.monitor",
                    ),
                ),
                ("began_s", models.FloatField(default=time.time)),
                ("due_s", models.FloatField(default=0)),
                ("read_s", models.FloatField(blank=True, null=True)),
                ("judged_s", models.FloatField(default=0)),
                ("problem", models.TextField(blank=True)),
                ("totals", models.BinaryField(default=bytes)),
                ("cursor", models.BinaryField(default=bytes)),
                ("memory", console.core.database.fields.JSONField(default=dict)),
                ("assessment", console.core.database.fields.JSONField(default=dict)),
            ],
        ),
        migrations.CreateModel(
            name="Total",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at_s", models.FloatField()),
                ("step_s", models.PositiveBigIntegerField()),
                ("data", models.BinaryField()),
                (
                    "monitor",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="totals",
                        to="monitoring.monitor",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["monitor", "at_s"], name="totals_by_time")],
            },
        ),
    ]
