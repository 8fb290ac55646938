import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("alerts", "0001_initial"), ("alerts", "0002_receiver_sender")]

    dependencies = [
        ("targets", "0001_squashed"),
    ]

    operations = [
        migrations.CreateModel(
            name="Receiver",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=100, unique=True)),
                (
                    "format",
                    console.core.database.fields.CharField(
                        choices=[
                            ("slack", "Slack"),
                            ("webhook", "Webhook, as Alertmanager sends"),
                            ("alertmanager", "Alertmanager"),
                            ("email", "Email"),
                        ],
                        max_length=16,
                    ),
                ),
                ("sealed_url", models.TextField(blank=True)),
                ("shown_address", models.TextField()),
                ("sender", console.core.database.fields.CharField(blank=True, max_length=254)),
                (
                    "least_severity",
                    console.core.database.fields.CharField(
                        choices=[("page", "page"), ("ticket", "ticket"), ("info", "info")],
                        default="info",
                        max_length=16,
                    ),
                ),
                ("target_names", console.core.database.fields.JSONField(blank=True, default=list)),
                ("is_enabled", models.BooleanField(default=True)),
                ("refreshed_at", models.DateTimeField(blank=True, null=True)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Alert",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", console.core.database.fields.CharField(db_index=True, max_length=300)),
                ("target_name", console.core.database.fields.CharField(blank=True, max_length=100)),
                ("kind", console.core.database.fields.CharField(max_length=60)),
                (
                    "severity",
                    console.core.database.fields.CharField(
                        choices=[("page", "page"), ("ticket", "ticket"), ("info", "info")], max_length=16
                    ),
                ),
                ("title", models.TextField()),
                ("detail", models.TextField(blank=True)),
                ("link", console.core.database.fields.CharField(blank=True, max_length=500)),
                ("is_notice", models.BooleanField(default=False)),
                ("fired_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("resolved_at", models.DateTimeField(blank=True, db_index=True, null=True)),
                (
                    "target",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="alerts",
                        to="targets.target",
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
            },
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "news",
                    console.core.database.fields.CharField(
                        choices=[("firing", "firing"), ("resolved", "resolved")], max_length=16
                    ),
                ),
                (
                    "progress",
                    console.core.database.fields.CharField(
                        choices=[
                            ("waiting", "waiting"),
                            ("delivered", "delivered"),
                            ("failed", "failed"),
                            ("dropped", "not sent"),
                        ],
                        db_index=True,
                        default="waiting",
                        max_length=16,
                    ),
                ),
                ("attempts", models.PositiveBigIntegerField(default=0)),
                ("note", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("first_tried_at", models.DateTimeField(blank=True, null=True)),
                ("ended_at", models.DateTimeField(blank=True, null=True)),
                (
                    "alert",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="deliveries", to="alerts.alert"
                    ),
                ),
                (
                    "receiver",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="deliveries", to="alerts.receiver"
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "deliveries",
                "ordering": ["pk"],
            },
        ),
        migrations.CreateModel(
            name="Silence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", console.core.database.fields.CharField(blank=True, max_length=60)),
                ("key", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("reason", console.core.database.fields.CharField(blank=True, max_length=300)),
                ("created_by", console.core.database.fields.CharField(blank=True, max_length=150)),
                ("starts_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ends_at", models.DateTimeField()),
                (
                    "target",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="silences",
                        to="targets.target",
                    ),
                ),
            ],
            options={
                "ordering": ["-pk"],
            },
        ),
        migrations.AddConstraint(
            model_name="alert",
            constraint=models.UniqueConstraint(
                condition=models.Q(("resolved_at", None)), fields=("key",), name="one_firing_per_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="alert",
            constraint=models.UniqueConstraint(
                condition=models.Q(("is_notice", True)), fields=("key",), name="one_notice_per_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="delivery",
            constraint=models.UniqueConstraint(fields=("alert", "receiver", "news"), name="one_delivery_of_each"),
        ),
    ]
