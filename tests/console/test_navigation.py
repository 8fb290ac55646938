import re

import pytest

from tests.support.crowding import done

LISTS = "rollouts gateways studies choices what-if runs schedules workloads slos factsheets alerts tokens account"
ADMINS_LISTS = "alerts/receivers alerts/receivers/deliveries users audit"


def links_in(page, label=r"\w+"):
    navigations = "".join(re.findall(rf'<nav [^>]*aria-label="{label}".*?</nav>', page.text, re.DOTALL))
    return re.findall(r'<a href="([^"]*)"( aria-current)?', navigations)


@pytest.mark.parametrize(("who", "lists"), [("operator", LISTS), ("admin", f"{LISTS} {ADMINS_LISTS}")])
def test_every_list_that_one_may_open_is_two_steps_away(request, who, lists):
    client = request.getfixturevalue(f"{who}_client")
    start = client.get("/account/")
    assert len(links_in(start, "Main")) == 5
    reached = {second for first, _ in links_in(start) for second, _ in links_in(client.get(first))}
    assert reached == {"/", *(f"/{each}/" for each in lists.split())}


@pytest.mark.parametrize(
    ("path", "marked"),
    [("/targets/", ["/", "/"]), ("/what-if/", ["/studies/", "/what-if/"]), ("/slos/new/", ["/workloads/"])],
)
def test_a_page_marks_its_section_and_a_list_its_tab(operator_client, path, marked):
    assert [url for url, is_current in links_in(operator_client.get(path)) if is_current] == marked


def test_a_comparison_links_to_itself_with_each_other_run_as_the_reference(operator_client, queue_run):
    a, b, c = (done(queue_run()).pk for _ in range(3))
    page = operator_client.get("/runs/compare/", {"run": [a, b, c]}).text
    links = [each.replace("&amp;", "&") for each in re.findall(r'href="([^"]*)">Make it the reference', page)]
    assert links == [f"?run={b}&run={a}&run={c}", f"?run={c}&run={a}&run={b}"]
    assert f"each against Run {c}<" in operator_client.get(f"/runs/compare/{links[1]}").text


def test_of_the_ticked_runs_the_oldest_is_the_reference(operator_client, queue_run):
    old, new = (done(queue_run()).pk for _ in range(2))
    assert 'name="ticked"' in operator_client.get("/runs/").text
    page = operator_client.get("/runs/compare/", {"ticked": 1, "run": [new, old]}, follow=True)
    assert page.redirect_chain == [(f"/runs/compare/?run={old}&run={new}", 302)]
