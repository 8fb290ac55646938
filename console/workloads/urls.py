from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.workloads import views

urlpatterns = [
    path("", for_viewers(views.index), name="workloads"),
    path("new/", for_operators(views.edit), name="workload-new"),
    path("<int:pk>/", for_viewers(views.detail), name="workload"),
    path("<int:pk>/edit/", for_operators(views.edit), name="workload-edit"),
    path("<int:pk>/delete/", for_operators(views.delete), name="workload-delete"),
]
