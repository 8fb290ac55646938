import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("rollouts", "0001_serving")]

    dependencies = [
        ("runs", "0001_squashed"),
        ("studies", "0001_squashed"),
        ("targets", "0001_squashed"),
    ]

    operations = [
        migrations.CreateModel(
            name="Rollout",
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
                ("before_knobs", console.core.database.fields.JSONField()),
                ("after_knobs", console.core.database.fields.JSONField()),
                ("good_knobs", console.core.database.fields.JSONField()),
                (
                    "watch",
                    console.core.database.fields.CharField(
                        choices=[("probe", "probe load"), ("traffic", "real traffic"), ("none", "a single request")],
                        max_length=16,
                    ),
                ),
                ("load_snapshot", console.core.database.fields.JSONField()),
                (
                    "step",
                    console.core.database.fields.CharField(
                        choices=[
                            ("before", "Before"),
                            ("applying", "Applying"),
                            ("watching", "Watching"),
                            ("rolling_back", "Rolling Back"),
                        ],
                        default="before",
                        max_length=16,
                    ),
                ),
                (
                    "outcome",
                    console.core.database.fields.CharField(
                        blank=True,
                        choices=[("promoted", "Promoted"), ("rolled_back", "Rolled Back"), ("paused", "Paused")],
                        max_length=16,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("outages_s", console.core.database.fields.JSONField(blank=True, default=list)),
                ("traffic", console.core.database.fields.JSONField(blank=True, default=dict)),
                ("looks", models.PositiveBigIntegerField(default=0)),
                ("runs", models.ManyToManyField(blank=True, related_name="rollouts", to="runs.run")),
                (
                    "study",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="rollouts",
                        to="studies.study",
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
        migrations.CreateModel(
            name="Proposal",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("changes", console.core.database.fields.JSONField()),
                ("slo_specs", console.core.database.fields.JSONField()),
                ("workload_snapshot", console.core.database.fields.JSONField()),
                ("load_snapshot", console.core.database.fields.JSONField()),
                ("snapshot_format", models.PositiveBigIntegerField(default=1)),
                (
                    "watch",
                    console.core.database.fields.CharField(
                        choices=[("probe", "probe load"), ("traffic", "real traffic"), ("none", "a single request")],
                        max_length=16,
                    ),
                ),
                (
                    "decision",
                    console.core.database.fields.CharField(
                        choices=[
                            ("open", "Open"),
                            ("approved", "Approved"),
                            ("rejected", "Rejected"),
                            ("superseded", "Superseded"),
                        ],
                        db_index=True,
                        default="open",
                        max_length=16,
                    ),
                ),
                ("held_because", models.TextField(blank=True)),
                ("created_by", console.core.database.fields.CharField(blank=True, max_length=150)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("decided_by", console.core.database.fields.CharField(blank=True, max_length=150)),
                (
                    "study",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="proposals",
                        to="studies.study",
                    ),
                ),
                (
                    "target",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="proposals", to="targets.target"
                    ),
                ),
                (
                    "rollout",
                    models.OneToOneField(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="proposal",
                        to="rollouts.rollout",
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
            },
        ),
    ]
