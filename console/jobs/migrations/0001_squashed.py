from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("jobs", "0001_initial"), ("jobs", "0002_fleet")]

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Lease",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("resource", console.core.database.fields.CharField(max_length=600, unique=True)),
                ("holder", console.core.database.fields.CharField(blank=True, max_length=40)),
                ("fence", models.PositiveBigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=300, unique=True)),
                ("host", console.core.database.fields.CharField(max_length=255)),
                ("queues", console.core.database.fields.JSONField()),
                ("free_slots", models.PositiveBigIntegerField()),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("stream", console.core.database.fields.CharField(max_length=40)),
                ("sequence", models.PositiveBigIntegerField()),
                ("kind", console.core.database.fields.CharField(max_length=20)),
                ("data", console.core.database.fields.JSONField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("stream", "sequence"), name="one_event_per_sequence")],
            },
        ),
    ]
