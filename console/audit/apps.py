from django.apps import AppConfig, apps
from django.contrib.auth import signals


class AuditConfig(AppConfig):
    name = "console.audit"

    def ready(self) -> None:
        from django.contrib.auth.models import User

        from console.audit import people
        from console.audit.tracking import Audited, track

        for model in apps.get_models():
            if issubclass(model, Audited):
                track(model, lambda row: row.audit_values())
        track(User, people.user_values)
        signals.user_logged_in.connect(people.logged_in)
        signals.user_logged_out.connect(people.logged_out)
        signals.user_login_failed.connect(people.login_failed)
