from typing import Any

from django.db import migrations


def make_operators(apps: Any, schema_editor: Any) -> None:
    """Before there were roles, every user could start jobs."""
    apps.get_model("auth", "User").objects.update(is_staff=True)


class Migration(migrations.Migration):
    dependencies = [("accounts", "0001_initial"), ("auth", "0012_alter_user_first_name_max_length")]

    operations = [migrations.RunPython(make_operators, migrations.RunPython.noop)]
