from django.db import migrations

import console.core.database.fields


class Migration(migrations.Migration):
    dependencies = [("gateways", "0001_squashed")]

    operations = [
        migrations.AddField(
            model_name="instance", name="states", field=console.core.database.fields.JSONField(default=dict)
        ),
    ]
