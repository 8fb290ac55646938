"""The console's address, for messages that are read outside it."""

import os

from django.conf import settings

VARIABLE = "TAILTUNER_CONSOLE_URL"


def console_url(otherwise: str = "http://127.0.0.1:8000") -> str:
    behind_proxy = next((origin for origin in settings.CSRF_TRUSTED_ORIGINS if "*" not in origin), "")
    return (os.environ.get(VARIABLE) or behind_proxy or otherwise).rstrip("/")
