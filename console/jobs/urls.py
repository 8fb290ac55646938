from django.urls import re_path

from console.jobs import views

urlpatterns = [re_path(r"^(?P<stream>[a-z]+-\d{1,18})/stop/$", views.stop, name="job-stop")]
