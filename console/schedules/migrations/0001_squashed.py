import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("schedules", "0001_initial")]

    dependencies = [
        ("factsheets", "0001_squashed"),
        ("rollouts", "0001_squashed"),
        ("runs", "0001_squashed"),
        ("studies", "0001_squashed"),
        ("targets", "0001_squashed"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=100, unique=True)),
                ("cron", console.core.database.fields.CharField(max_length=200)),
                ("time_zone", console.core.database.fields.CharField(default="UTC", max_length=64)),
                ("window", console.core.database.fields.CharField(blank=True, max_length=100)),
                ("is_paused", models.BooleanField(default=False)),
                ("next_due_at", models.DateTimeField(blank=True, null=True)),
                ("job_snapshot", console.core.database.fields.JSONField()),
                ("sealed_secrets", models.TextField(blank=True)),
                (
                    "notify",
                    console.core.database.fields.CharField(
                        choices=[("changes", "Only if something changed"), ("always", "Of every result")],
                        default="changes",
                        max_length=16,
                    ),
                ),
                ("publishes", models.BooleanField(default=False)),
                (
                    "winner",
                    console.core.database.fields.CharField(
                        choices=[
                            ("keep", "Only keep it"),
                            ("propose", "Propose it, for an operator to approve"),
                            ("apply", "Apply it under guard, if the evidence is sound"),
                        ],
                        default="keep",
                        max_length=16,
                    ),
                ),
                (
                    "watch",
                    console.core.database.fields.CharField(
                        choices=[("probe", "probe load"), ("traffic", "real traffic"), ("none", "a single request")],
                        default="probe",
                        max_length=16,
                    ),
                ),
                ("watch_s", models.FloatField(blank=True, null=True)),
                ("author", console.core.database.fields.CharField(max_length=150)),
                ("author_role", models.PositiveBigIntegerField()),
                ("author_is_user", models.BooleanField(default=False)),
                (
                    "author_user",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "baseline",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="runs.run",
                    ),
                ),
                (
                    "rollout_target",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="targets.target",
                    ),
                ),
                (
                    "target",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="schedules",
                        to="targets.target",
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Turn",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_by", console.core.database.fields.CharField(blank=True, max_length=150)),
                ("start_by", models.DateTimeField(blank=True, null=True)),
                ("window_ends_at", models.DateTimeField(blank=True, null=True)),
                (
                    "stage",
                    console.core.database.fields.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("running", "Running"),
                            ("applying", "Applying"),
                            ("completed", "Completed"),
                            ("skipped", "Skipped"),
                            ("stopped", "Stopped"),
                            ("failed", "Failed"),
                        ],
                        db_index=True,
                        default="waiting",
                        max_length=16,
                    ),
                ),
                ("note", models.TextField(blank=True)),
                ("was_cut_off", models.BooleanField(default=False)),
                ("fingerprint", console.core.database.fields.CharField(blank=True, max_length=16)),
                ("verdict", console.core.database.fields.CharField(blank=True, max_length=16)),
                ("comparison", console.core.database.fields.CharField(blank=True, max_length=16)),
                ("figures", console.core.database.fields.JSONField(blank=True, null=True)),
                (
                    "factsheet",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="factsheets.version",
                    ),
                ),
                (
                    "proposal",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="rollouts.proposal",
                    ),
                ),
                (
                    "rollout",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="rollouts.rollout",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="runs.run",
                    ),
                ),
                (
                    "schedule",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="turns", to="schedules.schedule"
                    ),
                ),
                (
                    "study",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="studies.study",
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
                "constraints": [models.UniqueConstraint(fields=("schedule", "due_at"), name="one_turn_per_time")],
            },
        ),
    ]
