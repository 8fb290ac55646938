from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.schedules import views

urlpatterns = [
    path("", for_viewers(views.index), name="schedules"),
    path("new/benchmark/", for_operators(views.with_job), {"kind": "benchmark"}, name="schedule-benchmark"),
    path("new/study/", for_operators(views.with_job), {"kind": "study"}, name="schedule-study"),
    path("times/", for_viewers(views.preview), name="schedule-times"),
    path("<int:pk>/", for_viewers(views.detail), name="schedule"),
    path("<int:pk>/trend/", for_viewers(views.trend), name="schedule-trend"),
    path("<int:pk>/edit/", for_operators(views.edit), name="schedule-edit"),
    path("<int:pk>/benchmark/", for_operators(views.with_job), {"kind": "benchmark"}, name="schedule-benchmark"),
    path("<int:pk>/study/", for_operators(views.with_job), {"kind": "study"}, name="schedule-study"),
    path("<int:pk>/act/", for_operators(views.act), name="schedule-act"),
    path("<int:pk>/delete/", for_operators(views.delete), name="schedule-delete"),
]
