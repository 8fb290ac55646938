from django.urls import path

from console.studies import views

urlpatterns = [
    path("", views.index, name="studies"),
    path("new/", views.new, name="study-new"),
    path("new-sweep/", views.new_sweep, name="sweep-new"),
    path("demo/", views.demo, name="demo"),
    path("<int:pk>/", views.detail, name="study"),
    path("<int:pk>/resume/", views.resume, name="study-resume"),
    path("<int:pk>/trials/", views.trials, name="study-trials"),
]
