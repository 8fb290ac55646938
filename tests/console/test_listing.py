import pytest

from console.runs.models import Run
from console.targets.models import Target


def names(client, query):
    return [each.name for each in client.get(f"/targets/?{query}").context["page"]]


def test_a_list_is_searched_filtered_and_sorted_by_its_address(operator_client):
    Target.objects.create(name="chat eu", url="http://a", gpu_model="H100", price_per_hour=2)
    Target.objects.create(name="chat us", command={"argv": ["vllm", "serve", "m"]}, price_per_hour=9)
    Target.objects.create(name="batch 100%", url="http://c")
    assert (
        names(operator_client, "")
        == names(operator_client, "sort=x&kind=y&q=%00")
        == ["batch 100%", "chat eu", "chat us"]
    )
    assert names(operator_client, "q=CHAT+h100") == ["chat eu"]
    assert names(operator_client, "q=%25") == ["batch 100%"]
    assert names(operator_client, "kind=managed") == names(operator_client, "q=vllm") == ["chat us"]
    assert names(operator_client, "sort=price") == ["chat us", "chat eu", "batch 100%"]


def test_runs_are_found_by_target_number_and_verdict(operator_client, queue_run):
    first, second = queue_run(), queue_run()
    Run.objects.filter(pk=first.pk).update(report={"verdict": "missed"})
    for query, found in {"q=emulated": [second, first], "verdict=missed": [first], "q=other": []}.items():
        assert list(operator_client.get(f"/runs/?{query}").context["page"]) == found


@pytest.mark.parametrize(
    "path",
    [
        "runs",
        "studies",
        "rollouts",
        "schedules",
        "alerts",
        "what-if",
        "factsheets",
        "gateways",
        "targets",
        "slos",
        "workloads",
    ],
)
def test_every_choice_of_every_list_can_be_asked_for(operator_client, path):
    for name, choices, _ in operator_client.get(f"/{path}/").context["finder"]["selects"]:
        for choice in choices:
            assert "Nothing matches" in operator_client.get(f"/{path}/", {name: choice, "q": "none 7"}).text
