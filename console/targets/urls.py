from django.urls import path

from console.targets import views

urlpatterns = [
    path("", views.index, name="targets"),
    path("new/", views.edit, name="target-new"),
    path("<int:pk>/", views.detail, name="target"),
    path("<int:pk>/edit/", views.edit, name="target-edit"),
    path("<int:pk>/check/", views.check, name="target-check"),
    path("<int:pk>/delete/", views.delete, name="target-delete"),
]
