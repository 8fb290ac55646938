from django.db import migrations

import console.core.database.fields


class Migration(migrations.Migration):
    dependencies = [("targets", "0002_relabel_content_types")]

    operations = [
        migrations.AlterField(
            model_name="setting",
            name="standing",
            field=console.core.database.fields.CharField(
                choices=[
                    ("good", "good"),
                    ("on_trial", "on trial"),
                    ("rolled_back", "rolled back"),
                    ("unwatched", "not watched"),
                ],
                default="good",
                max_length=16,
            ),
        )
    ]
