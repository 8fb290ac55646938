from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0005_records_expiry"),
    ]

    operations = [
        # The runs that exist keep the format that their hashes are of.
        migrations.AddField(
            model_name="run",
            name="export_format",
            field=models.PositiveSmallIntegerField(default=1),
        ),
        migrations.AlterField(
            model_name="run",
            name="export_format",
            field=models.PositiveSmallIntegerField(default=2),
        ),
    ]
