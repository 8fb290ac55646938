from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    initial = True

    replaces = [("slos", "0001_initial")]

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="StoredSlo",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", console.core.database.fields.CharField(max_length=100, unique=True)),
                ("objectives", models.TextField()),
            ],
            options={
                "verbose_name": "SLO",
                "ordering": ["name"],
            },
        ),
    ]
