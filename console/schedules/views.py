from datetime import timedelta
from functools import partial

from django.contrib import messages
from django.db.models import F, Q
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from benchmarks.errors import BadInput
from console.core.flags import NAMED_BY_FLAG, Named
from console.core.pages import BY_NAME, Listing, delete_view, flashing_bad_input, page_of, start_page
from console.core.templatetags import verdict
from console.jobs.queues import HOUSEKEEPING_QUEUE
from console.jobs.workers import live_workers
from console.schedules import services, summaries, turns
from console.schedules.baselines import WORSE
from console.schedules.forms import ScheduledBenchmarkForm, ScheduledChoiceForm, ScheduledStudyForm, ScheduleForm
from console.schedules.models import OPEN_STAGES, Schedule, Stage
from console.schedules.summaries import MOST_POINTS, trend_of
from console.schedules.timing import Timing

_FORMS = {"benchmark": ScheduledBenchmarkForm, "study": ScheduledStudyForm, "choice": ScheduledChoiceForm}
_WEEKS = (1, 4, 13, 52)
_USUAL_WEEKS = 13


def _shown(schedule: Schedule) -> tuple[object, ...]:
    turn = schedule.turns.defer("figures").first()
    change = turn and {WORSE: "regression", "better": "better"}.get(turn.comparison)
    last = (turn.stage, turn.verdict and verdict(turn.verdict), change, turn.due_at) if turn else "none yet"
    coming = summaries.next_times(schedule)[:1] or "paused"
    return last, schedule.target_label, schedule.job.describe(), schedule.timing.words, coming


_LISTING = Listing(
    search=("name", "cron", "time_zone", _shown),
    filters={"state": {"active": Q(is_paused=False), "paused": Q(is_paused=True)}},
    sorts=BY_NAME | {"next time": F("next_due_at").asc(nulls_last=True)},
)
NAMED_BY_FLAG["--ignore-window"] = Named("Run now, outside its window")
_STAYS = "Its history and its trend go too. Its runs, studies and factsheets stay."
delete = delete_view(Schedule, noun="schedule", back="schedules", stays=_STAYS, remove=services.remove_schedule)


def index(request: HttpRequest) -> HttpResponse:
    listed = _LISTING.context(request, Schedule.objects.select_related("target"))
    found = {each.pk: (each, last) for each, last in summaries.with_last_turns([each.pk for each in listed["page"]])}
    rows = [(each, summaries.next_times(each)[:1], last) for each, last in (found[row.pk] for row in listed["page"])]
    listed |= {"rows": rows, "has_beat": live_workers(HOUSEKEEPING_QUEUE)}
    return render(request, "schedules/index.html", listed)


def with_job(request: HttpRequest, kind: str, pk: int | None = None) -> HttpResponse:
    schedule = get_object_or_404(Schedule, pk=pk) if pk is not None else None
    return start_page(
        request,
        partial(_FORMS[kind], schedule=schedule),
        title=f"Replace the job of {schedule}" if schedule else f"Schedule a {kind}",
        action="Save",
    )


def edit(request: HttpRequest, pk: int) -> HttpResponse:
    schedule = get_object_or_404(Schedule, pk=pk)
    form = partial(ScheduleForm, schedule=schedule)
    return start_page(request, form, title=f"Edit {schedule}", action="Save")


def preview(request: HttpRequest) -> HttpResponse:
    """The next times of a form that is being filled in."""
    cron, zone, window = (request.GET.get(name, "")[:200] for name in ("cron", "time_zone", "window"))
    try:
        timing = Timing(cron, zone or "UTC", window)
        times = list(map(timing.local, timing.next_three(timezone.now())))
        return JsonResponse({"words": timing.words, "times": times})
    except BadInput as error:
        return JsonResponse({"error": str(error)})


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    schedule = get_object_or_404(Schedule, pk=pk)
    page = page_of(request, schedule.turns.defer("figures"))
    latest = schedule.turns.filter(stage=Stage.COMPLETED).first()
    context = {
        "schedule": schedule,
        "job": schedule.job,
        "next_times": summaries.next_times(schedule),
        "policy": summaries.policy_sentences(schedule),
        "is_open": schedule.timing.is_open(timezone.now()),
        "is_under_way": schedule.turns.filter(stage__in=OPEN_STAGES).exists(),
        "has_beat": live_workers(HOUSEKEEPING_QUEUE),
        "regression": latest if latest and latest.comparison == WORSE and latest.run != schedule.baseline else None,
        "page": page,
        "turns": [(schedule.timing.local(turn.due_at), turn) for turn in page],
    }
    return render(request, "schedules/detail.html", context)


def trend(request: HttpRequest, pk: int) -> HttpResponse:
    schedule = get_object_or_404(Schedule, pk=pk)
    weeks = next((each for each in _WEEKS if str(each) == request.GET.get("weeks")), _USUAL_WEEKS)
    shown = trend_of(schedule, timezone.now() - timedelta(weeks=weeks))
    context = {
        "schedule": schedule,
        "weeks": weeks,
        "spans": _WEEKS,
        "trend": shown,
        "is_cut": len(shown["points"]) == MOST_POINTS,
        "simulated": any((each["measured"] or each["winner"] or {}).get("simulated") for each in shown["points"]),
    }
    return render(request, "schedules/trend.html", context)


@require_POST
def act(request: HttpRequest, pk: int) -> HttpResponse:
    schedule = get_object_or_404(Schedule, pk=pk)
    with flashing_bad_input(request):
        if "run" in request.POST:
            turns.run_now(schedule, ignore_window=request.POST["run"] == "outside")
        elif "pause" in request.POST or "resume" in request.POST:
            services.set_paused(schedule, "pause" in request.POST)
        elif "accept" in request.POST:
            messages.success(request, f"{services.set_baseline(schedule)} is the baseline now.")
    return redirect(schedule)
