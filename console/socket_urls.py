from django.urls import re_path

from console.accounts.access import for_viewers
from console.jobs.consumers import JobConsumer

urlpatterns = [re_path(r"^ws/jobs/(?P<stream>[a-z]+-\d{1,18})/$", for_viewers(JobConsumer.as_asgi()))]
