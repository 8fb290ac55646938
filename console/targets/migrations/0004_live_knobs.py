from django.db import migrations, models

from console.core.database.fields import JSONField


class Migration(migrations.Migration):
    dependencies = [("targets", "0003_unwatched_standing")]

    operations = [
        migrations.AddField("server", "displaced", JSONField(blank=True, default=dict)),
        migrations.AddField("server", "live", JSONField(blank=True, null=True)),
        migrations.AddField("server", "started_knobs", JSONField(blank=True, null=True)),
        migrations.AddField(
            "target",
            "live_rollouts",
            models.BooleanField("Rollouts may change its knobs while it serves", default=False),
        ),
        migrations.AddField(
            "target", "live_studies", models.BooleanField("Studies may change its knobs while it serves", default=False)
        ),
    ]
