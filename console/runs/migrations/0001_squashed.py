import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [
        ("runs", "0001_initial"),
        ("runs", "0003_records_hash"),
        ("runs", "0004_fleet"),
        ("runs", "0005_records_expiry"),
    ]

    dependencies = [
        ("targets", "0001_squashed"),
    ]

    operations = [
        migrations.CreateModel(
            name="Run",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "state",
                    console.core.database.fields.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("paused", "Paused"),
                            ("stopped", "Stopped"),
                            ("failed", "Failed"),
                            ("errored", "Errored"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=16,
                    ),
                ),
                ("target_snapshot", console.core.database.fields.JSONField()),
                ("snapshot_format", models.PositiveBigIntegerField(default=1)),
                ("sealed_secrets", models.TextField(blank=True)),
                ("inline", models.BooleanField(default=False)),
                ("stop_requested", models.BooleanField(default=False)),
                ("pause_requested", models.BooleanField(default=False)),
                ("worker", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("fence", models.PositiveBigIntegerField(default=0)),
                ("writes", models.PositiveBigIntegerField(default=0)),
                ("interruptions", models.PositiveBigIntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("error_is_bad_input", models.BooleanField(default=False)),
                ("created_by", console.core.database.fields.CharField(blank=True, max_length=150)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(blank=True, null=True)),
                ("heartbeat_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_at", models.DateTimeField(blank=True, null=True)),
                ("slo_specs", console.core.database.fields.JSONField(blank=True, default=list)),
                ("workload_snapshot", console.core.database.fields.JSONField()),
                ("simulated", models.BooleanField(default=False)),
                ("load_snapshot", console.core.database.fields.JSONField()),
                ("knobs", console.core.database.fields.JSONField(blank=True, default=dict)),
                ("server", console.core.database.fields.JSONField(blank=True, null=True)),
                ("conditions", console.core.database.fields.JSONField(blank=True, null=True)),
                ("report", console.core.database.fields.JSONField(blank=True, null=True)),
                ("charts", console.core.database.fields.JSONField(blank=True, null=True)),
                ("records_sha256", console.core.database.fields.CharField(blank=True, max_length=64)),
                ("records_expired_at", models.DateTimeField(blank=True, null=True)),
                ("imported_from", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("number", models.PositiveBigIntegerField(blank=True, null=True)),
                ("why", models.TextField(blank=True)),
                ("role", console.core.database.fields.CharField(blank=True, max_length=16)),
                ("counts", models.BooleanField(default=False)),
                ("restarted", models.BooleanField(default=False)),
                ("start_s", models.FloatField(default=0)),
                ("took_s", models.FloatField(blank=True, null=True)),
                (
                    "target",
                    models.ForeignKey(
                        blank=True, null=True, on_delete=django.db.models.deletion.SET_NULL, to="targets.target"
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="RecordChunk",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("count", models.PositiveBigIntegerField()),
                ("data", models.BinaryField()),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="chunks", to="runs.run"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Share",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "state",
                    console.core.database.fields.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("paused", "Paused"),
                            ("stopped", "Stopped"),
                            ("failed", "Failed"),
                            ("errored", "Errored"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=16,
                    ),
                ),
                ("target_snapshot", console.core.database.fields.JSONField()),
                ("snapshot_format", models.PositiveBigIntegerField(default=1)),
                ("sealed_secrets", models.TextField(blank=True)),
                ("inline", models.BooleanField(default=False)),
                ("stop_requested", models.BooleanField(default=False)),
                ("pause_requested", models.BooleanField(default=False)),
                ("worker", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("fence", models.PositiveBigIntegerField(default=0)),
                ("writes", models.PositiveBigIntegerField(default=0)),
                ("interruptions", models.PositiveBigIntegerField(default=0)),
                ("error", models.TextField(blank=True)),
                ("error_is_bad_input", models.BooleanField(default=False)),
                ("created_by", console.core.database.fields.CharField(blank=True, max_length=150)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(blank=True, null=True)),
                ("heartbeat_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_at", models.DateTimeField(blank=True, null=True)),
                ("number", models.PositiveBigIntegerField()),
                ("worker_queue", console.core.database.fields.CharField(max_length=100)),
                ("plan", console.core.database.fields.JSONField()),
                ("is_ready", models.BooleanField(default=False)),
                ("starts_at", models.FloatField(blank=True, null=True)),
                ("progress", console.core.database.fields.JSONField(blank=True, null=True)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="shares", to="runs.run"
                    ),
                ),
                (
                    "target",
                    models.ForeignKey(
                        blank=True, null=True, on_delete=django.db.models.deletion.SET_NULL, to="targets.target"
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
                "abstract": False,
            },
        ),
    ]
