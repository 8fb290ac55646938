import re

import pytest
from django.test import Client

from console.accounts.roles import Role
from console.accounts.services import add_user
from console.slos.models import StoredSlo
from tests.console.test_access import ABSENT_ROW, routes_in

SITE, PASSWORD = "http://testserver", "a long enough phrase"
SLO = {"name": "fast", "objectives": "e2e:p99<=2s"}


def token_on(browser, path):
    return {"csrfmiddlewaretoken": re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', browser.get(path).text)[1]}


def log_in(browser, path="/login/", token=None, **more):
    form = {"username": "ann", "password": PASSWORD} | (token or token_on(browser, path)) | more
    return browser.post(path, form, headers={"referer": SITE + path}, follow=True)


@pytest.fixture
def browser():
    add_user("ann", role=Role.ADMIN, password=PASSWORD)
    return Client(enforce_csrf_checks=True)


def test_a_button_pressed_after_logging_out_leads_through_login_to_its_page_and_does_nothing(browser, queue_run):
    log_in(browser)
    run = queue_run()
    token = token_on(browser, page := f"/runs/{run.pk}/?a=1")
    browser.post("/logout/", token)
    asked = browser.post(f"/jobs/{run.stream}/stop/", token, headers={"referer": SITE + page}, follow=True)
    assert "Nothing was done, since you were logged out" in asked.text
    assert log_in(browser, asked.redirect_chain[-1][0]).redirect_chain == [(page, 302)]
    run.refresh_from_db()
    assert (run.state, run.stop_requested) == ("queued", False)


def test_a_form_from_before_the_latest_login_opens_again_and_saves_nothing(browser):
    log_in(browser)
    old, referer = token_on(browser, "/slos/new/"), {"referer": f"{SITE}/slos/new/"}
    log_in(browser)
    again = browser.post("/slos/new/", SLO | old, headers=referer, follow=True)
    assert again.redirect_chain == [("/slos/new/", 302)]
    assert "opened before your latest login" in again.text
    assert not StoredSlo.objects.exists()
    browser.post("/slos/new/", SLO | token_on(browser, "/slos/new/"), headers=referer)
    assert StoredSlo.objects.count() == 1


@pytest.mark.parametrize(("asked", "reached"), [("/runs/", "/runs/"), ("//elsewhere.example/runs/", "/")])
def test_a_second_login_tab_goes_on_to_its_page_within_the_console(browser, asked, reached):
    old = token_on(browser, "/login/")
    log_in(browser)
    answer = log_in(browser, token=old, next=asked)
    assert answer.redirect_chain == [(reached, 302)]
    assert "You are logged in already, as ann." in answer.text


def test_a_form_from_elsewhere_or_with_no_cookie_is_refused_with_a_remedy(browser):
    log_in(browser)
    form, elsewhere = SLO | token_on(browser, "/slos/new/"), "http://elsewhere.example"
    foreign = browser.post("/slos/new/", form, headers={"origin": elsewhere, "referer": f"{elsewhere}/runs/"})
    del browser.cookies["tailtuner_csrf"]
    no_cookie = browser.post("/slos/new/", form)
    for answer, remedy in ((foreign, "TAILTUNER_TRUSTED_ORIGINS"), (no_cookie, "allow cookies")):
        assert (answer.status_code, remedy in answer.text) == (403, True)
        assert 'href="/slos/new/">Open the page again' in answer.text
    assert not StoredSlo.objects.exists()


def test_no_address_of_a_button_is_a_dead_end(admin_client, target):
    paths = (path for _, path in routes_in("console.urls", ABSENT_ROW) if not path.startswith("/api/"))
    assert [path for path in paths if admin_client.get(path).status_code == 405] == ["/gateways/sync/"]
    answer = admin_client.get(f"/targets/{target.pk}/check/", follow=True)
    assert answer.redirect_chain == [(target.get_absolute_url(), 302)]
    assert "Nothing was done" in answer.text
    assert admin_client.get("/logout/", follow=True).context["user"].is_authenticated
