from django.urls import path

from console.workloads import views

urlpatterns = [
    path("", views.index, name="workloads"),
    path("new/", views.edit, name="workload-new"),
    path("<int:pk>/", views.detail, name="workload"),
    path("<int:pk>/edit/", views.edit, name="workload-edit"),
    path("<int:pk>/delete/", views.delete, name="workload-delete"),
]
