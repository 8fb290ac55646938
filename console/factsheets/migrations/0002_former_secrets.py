from django.db import migrations, models

import console.core.database.fields


class Migration(migrations.Migration):
    dependencies = [
        ("factsheets", "0001_squashed"),
    ]

    operations = [
        migrations.CreateModel(
            name="FormerSecret",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", console.core.database.fields.CharField(max_length=64, unique=True)),
                ("length", models.PositiveBigIntegerField()),
            ],
        ),
    ]
