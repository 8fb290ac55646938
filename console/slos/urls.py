from django.urls import path

from console.slos import views

urlpatterns = [
    path("", views.index, name="slos"),
    path("new/", views.edit, name="slo-new"),
    path("<int:pk>/edit/", views.edit, name="slo-edit"),
    path("<int:pk>/delete/", views.delete, name="slo-delete"),
]
