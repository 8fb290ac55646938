"""Version 1 had a target's server, settings and upkeep in an app of their own."""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("targets", "0001_squashed"), ("contenttypes", "0002_remove_content_type_name")]

    operations = [
        migrations.RunSQL(
            "UPDATE django_content_type SET app_label = 'targets' WHERE app_label = 'serving'",
            migrations.RunSQL.noop,
            elidable=True,
        )
    ]
