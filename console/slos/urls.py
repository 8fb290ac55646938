from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.slos import views

urlpatterns = [
    path("", for_viewers(views.index), name="slos"),
    path("new/", for_operators(views.edit), name="slo-new"),
    path("<int:pk>/edit/", for_operators(views.edit), name="slo-edit"),
    path("<int:pk>/delete/", for_operators(views.delete), name="slo-delete"),
]
