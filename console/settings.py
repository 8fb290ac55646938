"""One set of settings: SQLite and a folder as the job queue, unless DATABASE_URL and REDIS_URL say otherwise."""

import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from console.accounts.configuration import sign_in_settings
from console.api.limits import calls_per_minute
from console.core import security
from console.core.database.configuration import database_settings
from console.core.home import home_folder, secret_key
from console.jobs.queues import HOUSEKEEPING_QUEUE


def _listed(variable: str) -> list[str]:
    return [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]


def _folder_of(package: str) -> Path:
    found = find_spec(package)
    return Path((found and found.origin) or "").parent


def _every(seconds: float, task: str, **options: int) -> dict[str, Any]:
    return {"task": f"console.{task}", "schedule": seconds, "options": options}


HOME = home_folder()
SECRET_KEY = secret_key(HOME)
DEBUG = False
CSRF_TRUSTED_ORIGINS = [security.as_origin(each) for each in _listed("TAILTUNER_TRUSTED_ORIGINS")]
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *_listed("TAILTUNER_ALLOWED_HOSTS")]
ALLOWED_HOSTS += security.hosts_of(CSRF_TRUSTED_ORIGINS)
globals().update(security.tls_settings(CSRF_TRUSTED_ORIGINS))

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_beat",
    "console.accounts",
    "console.alerts",
    "console.api",
    "console.audit",
    "console.choices",
    "console.core.database",
    "console.factsheets",
    "console.gateways",
    "console.jobs",
    "console.monitoring",
    "console.retention",
    "console.rollouts",
    "console.runs",
    "console.schedules",
    "console.slos",
    "console.studies",
    "console.targets",
    "console.tokens",
    "console.whatif",
    "console.workloads",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "console.core.security.policy_middleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "console.monitoring.prometheus.token_middleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "console.api.middleware.TokenMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "console.accounts.access.AccessMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
ROOT_URLCONF = "console.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
USE_I18N = False

LOGIN_URL = LOGOUT_REDIRECT_URL = "login"
LOGIN_REDIRECT_URL = "home"
SESSION_COOKIE_NAME = "tailtuner_session"  # Cookies ignore the port, and other tools run on localhost too.
CSRF_COOKIE_NAME = "tailtuner_csrf"
CSRF_FAILURE_VIEW = "console.accounts.stale_tabs.csrf_failure"
PASSWORD_RESET_TIMEOUT = 3600  # Also the life of a login link, in seconds.
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{rule}Validator"}
    for rule in ("MinimumLength", "CommonPassword", "NumericPassword", "UserAttributeSimilarity")
]
TRUSTED_PROXIES, SSO_HEADER, SSO_ROLE = sign_in_settings()
API_CALLS_PER_MINUTE = calls_per_minute()

_ASSETS = Path(__file__).resolve().parent.parent
SCENARIOS_FOLDER = _ASSETS / "scenarios"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSETS / "templates"],
        "OPTIONS": {
            "builtins": [
                "django.templatetags.static",
                "console.alerts.templatetags.alerts",
                "console.core.templatetags",
            ],
            "context_processors": [
                "console.accounts.access.abilities",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "django.template.context_processors.request",
            ],
        },
    }
]
STATIC_URL = "/static/"
STATICFILES_DIRS = [
    _ASSETS / "static",
    ("plotly", _folder_of("plotly") / "package_data"),
    ("ninja", _folder_of("ninja") / "static" / "ninja"),
]
WHITENOISE_USE_FINDERS = True  # Nothing to collect before the first start.
warnings.filterwarnings("ignore", "StreamingHttpResponse must consume")  # WhiteNoise under ASGI.

DATABASES = {"default": database_settings(HOME)}

CHANNEL_LAYERS: dict[str, Any] = {}
CELERY_BROKER_TRANSPORT_OPTIONS: dict[str, Any] = {}
if CELERY_BROKER_URL := os.environ.get("REDIS_URL", ""):
    # redis-py's default timeout equals channels_redis's blocking pop, which would fail idle sockets.
    _REDIS = {"hosts": [{"address": CELERY_BROKER_URL, "socket_timeout": 15}]}
    CHANNEL_LAYERS["default"] = {"BACKEND": "channels_redis.core.RedisChannelLayer", "CONFIG": _REDIS}
else:
    CELERY_BROKER_URL = "filesystem://"
    CELERY_BROKER_TRANSPORT = "console.jobs.folder_queue:Transport"
    (_QUEUE := HOME / "queue").mkdir(exist_ok=True)
    CELERY_BROKER_TRANSPORT_OPTIONS = {f"data_folder_{way}": str(_QUEUE) for way in ("in", "out")}
    CELERY_BROKER_TRANSPORT_OPTIONS["polling_interval"] = 0.2
HAS_SHARED_BROKER = bool(CHANNEL_LAYERS)
LEASE_S = float(os.environ.get("TAILTUNER_LEASE_S") or 40)  # A job with no heartbeat for this long is taken over.
MONITOR_INTERVAL_S = float(os.environ.get("TAILTUNER_MONITOR_INTERVAL_S") or 15)
CELERY_TASK_DEFAULT_QUEUE = HOUSEKEEPING_QUEUE  # Jobs name their own.
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_TASK_IGNORE_RESULT = True
CELERY_WORKER_PREFETCH_MULTIPLIER = 1
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False
CELERY_WORKER_HIJACK_ROOT_LOGGER = False
CELERY_BEAT_SCHEDULER = "console.schedules.beat:SteadyScheduler"
CELERY_BEAT_SCHEDULE = {
    "advance schedules": _every(3, "schedules.tasks.tick", expire_seconds=10),
    "deliver alerts": _every(3, "alerts.tasks.deliver", expire_seconds=10),
    "look for changes": _every(10, "alerts.tasks.look_around", expire_seconds=10),
    "reconcile servers": _every(LEASE_S / 4, "serving.tasks.reconcile_all", expire_seconds=10),
    "expire old rows": _every(600, "retention.tasks.expire_old"),
    "forget unused files": _every(3600, "workloads.tasks.forget_unused"),
    "notice unread targets": _every(2 * MONITOR_INTERVAL_S, "monitoring.tasks.judge_unread", expire_seconds=30),
    "tidy jobs": _every(LEASE_S / 4, "jobs.tasks.tidy", expire_seconds=10),
}

ADDRESS_FILE = HOME / "address"  # Where the web server last listened, for `login-link`.
LOG_FILE = HOME / "tailtuner.log"
logging.raiseExceptions = False  # Or a full disk would print a traceback for each line that it cannot log.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "{asctime} {levelname} {name}: {message}", "style": "{"}},
    "handlers": {
        "file": {"class": "logging.FileHandler", "filename": LOG_FILE, "formatter": "plain", "delay": True},
        "stderr": {"class": "logging.StreamHandler", "formatter": "plain"},
    },
    "root": {
        "handlers": ["file", "stderr"] if os.environ.get("TAILTUNER_LOG_TO_STDERR") else ["file"],
        "level": "WARNING",
    },
    "loggers": {
        "django.request": {"level": "ERROR"},  # A refused login link would otherwise be logged whole.
        "kombu.connection": {"level": "ERROR"},  # It warns that a folder has no host name.
    },
}
