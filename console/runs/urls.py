from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.runs import views

urlpatterns = [
    path("", for_viewers(views.index), name="runs"),
    path("new/", for_operators(views.new), name="run-new"),
    path("<int:pk>/", for_viewers(views.detail), name="run"),
    path("<int:pk>/records.csv", for_viewers(views.export), {"file_format": "csv"}, name="run-csv"),
    path("<int:pk>/records.jsonl", for_viewers(views.export), {"file_format": "jsonl"}, name="run-jsonl"),
    path("compare/", for_viewers(views.compare), name="run-compare"),
    path("import/", for_operators(views.import_file), name="run-import"),
]
