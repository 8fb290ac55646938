import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import console.core.database.fields
import console.factsheets.models


class Migration(migrations.Migration):
    initial = True

    replaces = [("factsheets", "0001_initial")]

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Version",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("series", console.core.database.fields.CharField(max_length=600)),
                ("number", models.PositiveBigIntegerField()),
                ("title", console.core.database.fields.CharField(max_length=600)),
                ("about", console.core.database.fields.CharField(max_length=100)),
                ("verdict", console.core.database.fields.CharField(blank=True, max_length=16)),
                ("simulated", models.BooleanField()),
                ("document", models.TextField()),
                ("shared_document", models.TextField()),
                ("published_by", console.core.database.fields.CharField(max_length=150)),
                ("published_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "ordering": ["-pk"],
                "constraints": [models.UniqueConstraint(fields=("series", "number"), name="one_version_per_number")],
            },
        ),
        migrations.CreateModel(
            name="Link",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "token",
                    console.core.database.fields.CharField(
                        default=console.factsheets.models.new_token, max_length=64, unique=True
                    ),
                ),
                ("created_by", console.core.database.fields.CharField(max_length=150)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("revoked_at", models.DateTimeField(blank=True, null=True)),
                (
                    "version",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="links", to="factsheets.version"
                    ),
                ),
            ],
            options={
                "ordering": ["pk"],
            },
        ),
    ]
