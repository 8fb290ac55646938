from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.serving import views

urlpatterns = [
    path("<int:pk>/settings/", for_viewers(views.detail), name="serving"),
    path("<int:pk>/stop/", for_operators(views.stop), name="target-stop"),
]
