from django.urls import path

from console.factsheets import views

urlpatterns = [
    path("", views.index, name="factsheets"),
    path("runs/<int:pk>/", views.for_run, name="run-factsheet"),
    path("studies/<int:pk>/", views.for_study, name="study-factsheet"),
    path("targets/<int:pk>/", views.for_target, name="target-factsheet"),
    path("<int:pk>/", views.published, name="factsheet"),
    path("<int:pk>/share/", views.share, name="factsheet-share"),
    path("links/<int:pk>/revoke/", views.revoke, name="factsheet-revoke"),
    path("compare/", views.compare, name="factsheet-compare"),
    path("shared/<slug:token>/", views.shared, name="shared-factsheet"),
    path("schema/1.json", views.schema, name="factsheet-schema"),
]
