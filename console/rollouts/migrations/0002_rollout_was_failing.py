from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("rollouts", "0001_squashed")]

    operations = [migrations.AddField("rollout", "was_failing", models.BooleanField(default=False))]
