from celery import Celery

from console.bootstrap import use_settings

use_settings()
app = Celery("tailtuner", include=["console.jobs.tasks", "console.retention.tasks", "console.workloads.tasks"])
app.config_from_object("django.conf:settings", namespace="CELERY")
