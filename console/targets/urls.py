from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.targets import views

urlpatterns = [
    path("new/", for_operators(views.edit), name="target-new"),
    path("<int:pk>/edit/", for_operators(views.edit), name="target-edit"),
    path("<int:pk>/check/", for_operators(views.check), name="target-check"),
    path("<int:pk>/settings/", for_viewers(views.history), name="serving"),
    path("<int:pk>/stop/", for_operators(views.stop), name="target-stop"),
    path("<int:pk>/delete/", for_operators(views.delete), name="target-delete"),
]
