from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.studies import views

urlpatterns = [
    path("", for_viewers(views.index), name="studies"),
    path("capacity/", for_operators(views.new_capacity), name="capacity-new"),
    path("new/", for_operators(views.new), name="study-new"),
    path("new-sweep/", for_operators(views.new_sweep), name="sweep-new"),
    path("demo/", for_operators(views.demo), name="demo"),
    path("<int:pk>/", for_viewers(views.detail), name="study"),
    path("<int:pk>/resume/", for_operators(views.resume), name="study-resume"),
    path("<int:pk>/trials/", for_viewers(views.trials), name="study-trials"),
]
