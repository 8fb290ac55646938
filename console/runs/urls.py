from django.urls import path

from console.runs import views

urlpatterns = [
    path("", views.index, name="runs"),
    path("new/", views.new, name="run-new"),
    path("<int:pk>/", views.detail, name="run"),
]
