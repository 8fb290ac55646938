import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import console.core.database.fields
import console.targets.models


class Migration(migrations.Migration):
    initial = True

    replaces = [
        ("targets", "0001_initial"),
        ("targets", "0002_energy_and_notes"),
        ("targets", "0003_fleet"),
        ("targets", "0004_serving"),
        ("targets", "0005_launchers"),
        ("serving", "0001_serving"),
        ("serving", "0002_first_settings"),
        ("serving", "0003_launchers"),
    ]

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Target",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=100, unique=True)),
                ("url", console.core.database.fields.CharField(blank=True, max_length=500, verbose_name="URL")),
                ("command", console.core.database.fields.JSONField(blank=True, null=True)),
                ("launcher", console.core.database.fields.JSONField(blank=True, default=dict)),
                ("engine", console.core.database.fields.CharField(default="vllm", max_length=20)),
                ("model", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("knobs", console.core.database.fields.JSONField(blank=True, default=dict)),
                ("declared_knobs", console.core.database.fields.JSONField(blank=True, default=list)),
                (
                    "power_url",
                    console.core.database.fields.CharField(blank=True, max_length=500, verbose_name="Power meter URL"),
                ),
                (
                    "power_gpus",
                    console.core.database.fields.CharField(
                        blank=True, max_length=500, verbose_name="Its GPUs on the meter"
                    ),
                ),
                (
                    "idle_s",
                    models.FloatField(
                        blank=True,
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(4),
                            django.core.validators.MaxValueValidator(600),
                        ],
                        verbose_name="Idle time to meter (s)",
                    ),
                ),
                ("sealed_secrets", models.TextField(blank=True)),
                ("ca_pem", models.TextField(blank=True, verbose_name="CA certificate")),
                (
                    "start_timeout_s",
                    models.PositiveBigIntegerField(
                        default=900,
                        validators=[django.core.validators.MinValueValidator(1)],
                        verbose_name="Start timeout (s)",
                    ),
                ),
                (
                    "gpu_model",
                    console.core.database.fields.CharField(blank=True, max_length=100, verbose_name="GPU model"),
                ),
                (
                    "gpu_count",
                    models.PositiveBigIntegerField(
                        blank=True,
                        null=True,
                        validators=[django.core.validators.MinValueValidator(1)],
                        verbose_name="GPU count",
                    ),
                ),
                (
                    "price_per_hour",
                    models.FloatField(blank=True, null=True, validators=[django.core.validators.MinValueValidator(0)]),
                ),
                (
                    "queue",
                    console.core.database.fields.CharField(blank=True, max_length=60, verbose_name="Worker queue"),
                ),
                ("gpu_set", console.core.database.fields.CharField(blank=True, max_length=100, verbose_name="GPU set")),
                (
                    "serve_at",
                    console.core.database.fields.CharField(
                        blank=True, max_length=300, verbose_name="Address to serve at"
                    ),
                ),
                (
                    "may_restart",
                    models.BooleanField(default=False, verbose_name="Studies may restart it while it is serving"),
                ),
                (
                    "grid_g_per_kwh",
                    models.FloatField(blank=True, null=True, verbose_name="Grid intensity (g CO2e/kWh)"),
                ),
                ("pue", models.FloatField(blank=True, null=True, verbose_name="PUE")),
                ("model_revision", console.core.database.fields.CharField(blank=True, max_length=200)),
                (
                    "intended_use",
                    models.TextField(blank=True, validators=[django.core.validators.MaxLengthValidator(4000)]),
                ),
                ("limits", models.TextField(blank=True, validators=[django.core.validators.MaxLengthValidator(4000)])),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Setting",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("knobs", console.core.database.fields.JSONField()),
                ("command", models.TextField()),
                (
                    "standing",
                    console.core.database.fields.CharField(
                        choices=[("good", "good"), ("on_trial", "on trial"), ("rolled_back", "rolled back")],
                        default="good",
                        max_length=16,
                    ),
                ),
                ("why", console.core.database.fields.CharField(max_length=200)),
                ("link", console.core.database.fields.CharField(blank=True, max_length=100)),
                ("since", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "target",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="history", to="targets.target"
                    ),
                ),
            ],
            options={
                "db_table": "serving_setting",
                "ordering": ["-pk"],
            },
        ),
        migrations.CreateModel(
            name="Server",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("url", console.core.database.fields.CharField(blank=True, max_length=500)),
                ("machine", console.core.database.fields.CharField(blank=True, max_length=255)),
                ("sealed_secrets", models.TextField(blank=True)),
                ("since", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "target",
                    models.OneToOneField(
                        on_delete=console.targets.models.protect_unless_deployment,
                        related_name="server",
                        to="targets.target",
                    ),
                ),
            ],
            options={
                "db_table": "serving_server",
            },
        ),
        migrations.CreateModel(
            name="Check",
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
                ("server", console.core.database.fields.JSONField(blank=True, null=True)),
                ("meter", console.core.database.fields.JSONField(blank=True, null=True)),
                ("findings", console.core.database.fields.JSONField(blank=True, default=list)),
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
            name="Upkeep",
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
                ("stops", models.BooleanField(default=False)),
                (
                    "target",
                    models.ForeignKey(
                        blank=True, null=True, on_delete=django.db.models.deletion.SET_NULL, to="targets.target"
                    ),
                ),
            ],
            options={
                "db_table": "serving_upkeep",
                "ordering": ["-pk"],
                "abstract": False,
            },
        ),
    ]
