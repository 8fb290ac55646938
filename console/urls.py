from django.urls import include, path

from console.accounts.access import for_anyone, for_viewers
from console.dashboard import views

urlpatterns = [
    path("", for_viewers(views.home), name="home"),
    path("healthz", for_anyone(views.health)),
    path("", include("console.accounts.urls")),
    path("alerts/", include("console.alerts.urls")),
    path("schedules/", include("console.schedules.urls")),
    path("", include("console.monitoring.urls")),
    path("api/v1/", include("console.api.urls")),
    path("tokens/", include("console.tokens.urls")),
    path("audit/", include("console.audit.urls")),
    path("jobs/", include("console.jobs.urls")),
    path("targets/", include("console.targets.urls")),
    path("rollouts/", include("console.rollouts.urls")),
    path("gateways/", include("console.gateways.urls")),
    path("slos/", include("console.slos.urls")),
    path("workloads/", include("console.workloads.urls")),
    path("runs/", include("console.runs.urls")),
    path("studies/", include("console.studies.urls")),
    path("what-if/", include("console.whatif.urls")),
    path("factsheets/", include("console.factsheets.urls")),
]
