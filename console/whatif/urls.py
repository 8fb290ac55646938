from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.whatif import views

urlpatterns = [
    path("", for_viewers(views.index), name="whatifs"),
    path("new/", for_operators(views.new), name="whatif-new"),
    path("new-experiment/", for_operators(views.new_experiment), name="experiment-new"),
    path("<int:pk>/", for_viewers(views.detail), name="whatif"),
]
