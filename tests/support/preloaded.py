"""What the fork server of `forking.py` imports. None of it reads the environment or Django's settings as it loads."""

import gc
import importlib
import pkgutil

import benchmarks
import tuner

_LIBRARIES = (
    "cryptography.fernet",
    "django.contrib.auth.hashers",
    "django.core.management.base",
    "django.db.backends.sqlite3.base",
    "django.db.migrations.executor",
    "django.forms",
    "django.template.loader",
    "django.urls",
    "django.views.generic",
    "httpcore",
    "httpx",
    "psycopg",
    "pytest",  # Each fork imports the program that started the tests.
    "rich.progress",
    "yaml",
)

for _name in _LIBRARIES:
    importlib.import_module(_name)
for _package in (benchmarks, tuner):
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
gc.freeze()  # A fork's collections would otherwise copy every page.
