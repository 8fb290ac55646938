from django.urls import include, path, re_path

from console.accounts.access import for_admins, for_anyone, for_operators, for_viewers
from console.audit.views import index as audit_log
from console.dashboard import views
from console.jobs.views import stop as stop_job

urlpatterns = [
    path("", for_viewers(views.home), name="home"),
    path("targets/", for_viewers(views.home), name="targets"),
    path("healthz", for_anyone(views.health)),
    path("", include("console.accounts.urls")),
    path("alerts/", include("console.alerts.urls")),
    path("schedules/", include("console.schedules.urls")),
    path("", include("console.monitoring.urls")),
    path("api/v1/", include("console.api.urls")),
    path("tokens/", include("console.tokens.urls")),
    path("audit/", for_admins(audit_log), name="audit"),
    re_path(r"^jobs/(?P<stream>[a-z]+-\d{1,18})/stop/$", for_operators(stop_job), name="job-stop"),
    path("targets/", include("console.targets.urls")),
    path("rollouts/", include("console.rollouts.urls")),
    path("gateways/", include("console.gateways.urls")),
    path("slos/", include("console.slos.urls")),
    path("workloads/", include("console.workloads.urls")),
    path("runs/", include("console.runs.urls")),
    path("studies/", include("console.studies.urls")),
    path("choices/", include("console.choices.urls")),
    path("what-if/", include("console.whatif.urls")),
    path("factsheets/", include("console.factsheets.urls")),
]
