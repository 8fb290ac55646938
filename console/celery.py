from celery import Celery

from console.bootstrap import use_settings

use_settings()
app = Celery("tailtuner")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
