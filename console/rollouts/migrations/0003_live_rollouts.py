from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("rollouts", "0002_rollout_was_failing")]

    operations = [
        migrations.AddField("rollout", "is_live", models.BooleanField(default=False)),
        migrations.AddField("rollout", "restart_reason", models.TextField(blank=True)),
    ]
