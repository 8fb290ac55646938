from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("database", "0001_initial"), ("database", "0002_widen_columns")]

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="KeyFingerprint",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("value", console.core.database.fields.CharField(max_length=64)),
            ],
        ),
    ]
