from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("gateways", "0003_response_cache")]

    operations = [
        migrations.AlterField(model_name="batch", name="format", field=models.PositiveBigIntegerField(default=2)),
    ]
