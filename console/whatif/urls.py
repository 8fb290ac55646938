from django.urls import path

from console.whatif import views

urlpatterns = [
    path("", views.index, name="whatifs"),
    path("new/", views.new, name="whatif-new"),
    path("new-experiment/", views.new_experiment, name="experiment-new"),
    path("<int:pk>/", views.detail, name="whatif"),
]
