from django.urls import path

from console.runs import views

urlpatterns = [
    path("", views.index, name="runs"),
    path("new/", views.new, name="run-new"),
    path("<int:pk>/", views.detail, name="run"),
    path("<int:pk>/records.csv", views.export, {"file_format": "csv"}, name="run-csv"),
    path("<int:pk>/records.jsonl", views.export, {"file_format": "jsonl"}, name="run-jsonl"),
    path("compare/", views.compare, name="run-compare"),
    path("import/", views.import_file, name="run-import"),
]
