import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("gateways", "0001_initial")]

    dependencies = [
        ("slos", "0001_squashed"),
        ("targets", "0001_squashed"),
    ]

    operations = [
        migrations.CreateModel(
            name="Drain",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("holder", console.core.database.fields.CharField(max_length=40)),
                ("began_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "target",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="drain", to="targets.target"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Gateway",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=100, unique=True)),
                ("objectives", models.TextField(blank=True)),
                ("policies", console.core.database.fields.JSONField(blank=True, default=dict)),
                ("snapshot_format", models.PositiveBigIntegerField(default=1)),
                ("instance_count", models.PositiveBigIntegerField(default=1)),
                ("set_name", console.core.database.fields.CharField(default="main", max_length=40)),
                ("token_sha256", console.core.database.fields.CharField(blank=True, db_index=True, max_length=64)),
                (
                    "staging",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="targets.target",
                    ),
                ),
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
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="CallerKey",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=100)),
                ("cohort", console.core.database.fields.CharField(blank=True, max_length=100)),
                ("key_sha256", console.core.database.fields.CharField(max_length=64)),
                (
                    "gateway",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="caller_keys", to="gateways.gateway"
                    ),
                ),
            ],
            options={
                "ordering": ["name", "pk"],
            },
        ),
        migrations.CreateModel(
            name="Shift",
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
                ("slo_specs", console.core.database.fields.JSONField()),
                ("percents", console.core.database.fields.JSONField()),
                ("step_s", models.FloatField()),
                ("step_began_s", models.FloatField(blank=True, null=True)),
                ("steps", console.core.database.fields.JSONField(blank=True, default=list)),
                (
                    "outcome",
                    console.core.database.fields.CharField(
                        blank=True,
                        choices=[("promoted", "Promoted"), ("rolled_back", "Rolled Back"), ("paused", "Paused")],
                        max_length=16,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                (
                    "gateway",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="shifts", to="gateways.gateway"
                    ),
                ),
                ("new_targets", models.ManyToManyField(related_name="shifts_to", to="targets.target")),
                ("old_targets", models.ManyToManyField(related_name="shifts_from", to="targets.target")),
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
            name="Batch",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("ended_s", models.FloatField(db_index=True)),
                ("count", models.PositiveBigIntegerField()),
                ("format", models.PositiveBigIntegerField(default=1)),
                ("data", models.BinaryField()),
                (
                    "gateway",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="batches",
                        to="gateways.gateway",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["gateway", "ended_s"], name="batches_by_time")],
            },
        ),
        migrations.CreateModel(
            name="Instance",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", console.core.database.fields.CharField(max_length=300)),
                ("host", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("seen_s", models.FloatField(default=0)),
                ("has_left", models.BooleanField(default=False)),
                ("revision", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("refusal", models.TextField(blank=True)),
                ("busy", console.core.database.fields.JSONField(default=dict)),
                ("limits", console.core.database.fields.JSONField(default=dict)),
                ("overdue", console.core.database.fields.JSONField(default=dict)),
                ("dropped", models.PositiveBigIntegerField(default=0)),
                ("last_batch", models.PositiveBigIntegerField(default=0)),
                (
                    "gateway",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="instances", to="gateways.gateway"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("gateway", "key"), name="one_row_per_instance")],
            },
        ),
        migrations.CreateModel(
            name="Member",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("is_fallback", models.BooleanField(default=False)),
                (
                    "gateway",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="members", to="gateways.gateway"
                    ),
                ),
                (
                    "target",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="memberships", to="targets.target"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("gateway", "target"), name="one_place_in_a_gateway")],
            },
        ),
    ]
