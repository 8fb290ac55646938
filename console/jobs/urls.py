from django.urls import re_path

from console.accounts.access import for_operators
from console.jobs import views

urlpatterns = [re_path(r"^(?P<stream>[a-z]+-\d{1,18})/stop/$", for_operators(views.stop), name="job-stop")]
