from django.urls import path

from console.accounts.access import for_operators, for_viewers
from console.monitoring import prometheus, views
from console.monitoring.control_room import control_room

urlpatterns = [
    path(prometheus.PATH.lstrip("/"), for_viewers(prometheus.metrics), name="metrics"),
    path("targets/<int:pk>/", for_viewers(control_room), name="target"),
    path("targets/<int:pk>/monitor/", for_viewers(views.to_control_room), name="monitor"),
    path("targets/<int:pk>/monitor/edit/", for_operators(views.edit), name="monitor-edit"),
    path("targets/<int:pk>/monitor/delete/", for_operators(views.delete), name="monitor-delete"),
    path("targets/<int:pk>/monitor/rules.yml", for_viewers(views.rules), name="monitor-rules"),
    path("targets/<int:pk>/monitor/prometheusrule/", for_viewers(views.prometheus_rule), name="monitor-prometheusrule"),
    path("targets/<int:pk>/monitor/study/", for_operators(views.propose_study), name="monitor-study"),
]
