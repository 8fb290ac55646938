from django.urls import path

from console.accounts.access import for_admins
from console.audit import views

urlpatterns = [path("", for_admins(views.index), name="audit")]
