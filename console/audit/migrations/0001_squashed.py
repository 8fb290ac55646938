import django.utils.timezone
from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("audit", "0001_initial")]

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Entry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                ("actor", console.core.database.fields.CharField(db_index=True, max_length=200)),
                ("via", console.core.database.fields.CharField(max_length=100)),
                ("address", console.core.database.fields.CharField(blank=True, max_length=45)),
                ("action", console.core.database.fields.CharField(db_index=True, max_length=40)),
                ("kind", console.core.database.fields.CharField(db_index=True, max_length=60)),
                ("subject_id", console.core.database.fields.CharField(blank=True, max_length=40)),
                ("subject", console.core.database.fields.CharField(max_length=300)),
                ("changes", console.core.database.fields.JSONField(default=dict)),
                ("format", models.PositiveBigIntegerField(default=1)),
            ],
            options={
                "verbose_name_plural": "entries",
                "ordering": ["-pk"],
            },
        ),
    ]
