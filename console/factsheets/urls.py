from django.urls import path

from console.factsheets import views

urlpatterns = [path("runs/<int:pk>/", views.for_run, name="run-factsheet")]
