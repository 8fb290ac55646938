from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("workloads", "0001_initial")]

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="StoredFile",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", console.core.database.fields.CharField(max_length=64, unique=True)),
                ("format", models.PositiveBigIntegerField(default=1)),
                ("data", models.BinaryField()),
                ("description", console.core.database.fields.JSONField()),
                ("stored_at", models.DateTimeField(auto_now=True)),
            ],
        ),
        migrations.CreateModel(
            name="StoredWorkload",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=100, unique=True)),
                ("prompt_tokens", console.core.database.fields.CharField(default="128", max_length=40)),
                ("output_tokens", console.core.database.fields.CharField(default="64", max_length=40)),
                ("shared_prefix_tokens", models.PositiveBigIntegerField(default=0)),
                (
                    "api",
                    console.core.database.fields.CharField(
                        choices=[("chat", "Chat"), ("completions", "Completions")],
                        default="chat",
                        max_length=16,
                        verbose_name="API",
                    ),
                ),
                ("file", console.core.database.fields.JSONField(blank=True, null=True)),
            ],
            options={
                "verbose_name": "workload",
                "ordering": ["name"],
            },
        ),
    ]
