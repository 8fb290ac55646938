import json
import re
import ssl
from datetime import timedelta
from pathlib import Path

import pytest
import trustme
from django.db import transaction
from django.utils import timezone

from benchmarks import addresses
from benchmarks.errors import BadInput
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from console.accounts.roles import Actor, Role, acting_as
from console.alerts import delivery
from console.alerts.delivery import deliver_due
from console.alerts.messages import console_url
from console.alerts.models import KINDS, Alert, Delivery, Receiver, Silence
from console.alerts.receivers import save_receiver, send_test
from console.alerts.services import add_silence, announce, end_silence, fire, firing, resolve
from console.alerts.signals import look_for_changes
from console.audit.models import Entry
from console.jobs.models import State
from console.rollouts import proposals
from console.rollouts.models import Outcome, Step, concluded
from console.rollouts.services import promote, settle, start_rollout
from console.targets.models import Server, Target, restored
from console.targets.requests import TargetRequest
from console.targets.services import apply_request, start_upkeep
from tests.support.clocks import Clock, all_at_once
from tests.support.commands import wait_for
from tests.support.emulators import EMULATOR
from tests.support.inboxes import Alertmanager, MailServer, Webhook
from tests.support.measuring import SHORT
from tests.support.stack import MissingProgram

FIRED, RESOLVED = ("burn_rate", "firing"), ("burn_rate", "resolved")
MAIL = {"format": "email", "sender": "tailtuner@example.com", "to": ["a@example.com, b@example.com"]}


@pytest.fixture(autouse=True)
def _as_admin():
    with acting_as(Actor("ada", "page", Role.ADMIN)):
        yield


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def hook():
    with Webhook() as webhook:
        save_receiver("team", format="webhook", url=webhook.url)
        yield webhook


@pytest.fixture
def prod():
    target = Target(name="prod")
    apply_request(target, TargetRequest.of({"launch": EMULATOR, "knobs": {"max_num_seqs": 8}}))
    target.save()
    Server.objects.create(target=target)
    return target


def burn(key="a", target=None, **values):
    return fire(key, target=target, **{"kind": "burn_rate", "severity": "ticket", "title": "Too slow"} | values)


def heard(hook):
    deliver_due()
    return hook.heard()


def test_many_processes_fire_deliver_and_resolve_an_alert_once(hook):
    assert len({alert.pk for alert in all_at_once(burn)}) == 1
    all_at_once(deliver_due)
    assert sum(all_at_once(lambda: resolve("a"))) == 1
    all_at_once(deliver_due)
    assert hook.heard() == [FIRED, RESOLVED]


def test_new_words_are_no_news_but_a_higher_severity_and_a_return_are(hook):
    burn()
    assert burn(title="Slower still", severity="info").title == "Slower still"
    assert heard(hook) == [FIRED]
    burn(severity="page")
    resolve("a")
    burn()
    assert heard(hook) == [FIRED, RESOLVED, FIRED, RESOLVED, FIRED]
    assert [each["commonLabels"]["severity"] for each in hook.accepted] == ["ticket"] * 2 + ["page"] * 2 + ["ticket"]


def test_a_notice_is_told_once_and_nothing_is_told_of_work_that_was_rolled_back(hook):
    for _ in range(2):
        announce("n", target=None, kind="news", severity="info", title="Done")
    with transaction.atomic():
        burn()
        transaction.set_rollback(True)
    assert (heard(hook), firing().count()) == ([("news", "firing")], 0)


def test_failures_are_retried_ever_later_and_in_order(hook, clock):
    hook.answers = [(500, {}), (429, {"Retry-After": "120"}), (302, {"Location": "/elsewhere"})]
    burn()
    resolve("a")
    burn()
    for wait_s, attempts in [(0, 1), (0, 1), (6, 2), (100, 2), (21, 3)]:
        clock.skip(seconds=wait_s)
        assert (heard(hook), len(hook.paths)) == ([], attempts)
    assert "Redirects are not followed" in Delivery.objects.first().note
    clock.skip(seconds=21)
    assert heard(hook) == [FIRED, RESOLVED, FIRED]
    assert set(hook.paths) == {"/hook/s3cret-path"}


def test_a_message_whose_sender_died_is_sent_by_another(hook, clock, monkeypatch):
    def die(*_):
        raise SystemExit

    burn()
    with monkeypatch.context() as patch:
        patch.setattr(delivery, "send", die)
        with pytest.raises(SystemExit):
            deliver_due()
    assert heard(hook) == []
    clock.skip(minutes=3)
    assert heard(hook) == [FIRED]


def test_only_what_is_over_is_given_up_and_a_dead_receiver_holds_up_no_other(hook, clock):
    with Webhook() as dead:
        save_receiver("dead", format="slack", url=dead.url)
    burn()
    for expected in ("waiting", "waiting"):
        assert heard(hook) == [FIRED]
        assert Delivery.objects.get(receiver__name="dead").progress == expected
        clock.skip(hours=25)
    resolve("a")
    deliver_due()
    failed = Delivery.objects.filter(receiver__name="dead").first()
    assert (failed.progress, "s3cret" in failed.note, "Could not connect" in failed.note) == ("failed", False, True)


def test_a_silenced_alert_is_told_only_if_it_outlasts_the_silence(hook, prod, clock):
    add_silence(duration_s=3600, target=prod)
    burn("brief", prod)
    burn("lasting", prod)
    burn("elsewhere")
    resolve("brief")
    assert heard(hook) == [FIRED]
    clock.skip(minutes=61)
    deliver_due()
    assert [each["commonLabels"]["key"] for each in hook.accepted] == ["elsewhere", "lasting"]


def test_whoever_heard_an_alert_fire_hears_it_resolve_despite_a_silence(hook):
    alert = burn()
    deliver_due()
    silence = add_silence(duration_s=60, alert=alert)
    resolve("a")
    burn()
    assert heard(hook) == [FIRED, RESOLVED]
    end_silence(silence.pk)
    assert heard(hook) == [FIRED, RESOLVED, FIRED]


def test_a_receiver_hears_what_it_asked_for_including_what_fires_already(prod):
    burn("early", prod, severity="page")
    with Webhook() as hook:
        save_receiver("pager", format="webhook", url=hook.url, least_severity="page", target_names=["prod"])
        burn("mild", prod)
        burn("other", severity="page")
        Server.objects.all().delete()
        prod.delete()
        assert heard(hook) == [FIRED, RESOLVED]
    assert {(each["commonLabels"]["key"], each["commonLabels"]["target"]) for each in hook.accepted} == {
        ("early", "prod")
    }


def test_slack_gets_a_servers_words_as_plain_text_that_fits(hook, monkeypatch):
    monkeypatch.setenv("TAILTUNER_CONSOLE_URL", "https://console.example.com/")
    save_receiver("team", format="slack", url=None)
    burn(title="p99 <= 2s & <!channel>", detail="<!here> " * 1000, link="/runs/1/")
    deliver_due()
    (message,) = hook.accepted
    title, detail, link = (block["text"] for block in message["blocks"])
    assert message["text"] == "[ticket] p99 &lt;= 2s &amp; &lt;!channel&gt;"
    assert (title["type"], detail["type"], len(detail["text"])) == ("plain_text", "plain_text", 3000)
    assert link["text"] == "<https://console.example.com/runs/1/|Open in tailtuner>"


@pytest.mark.slow
def test_the_real_alertmanager_takes_our_alerts_and_passes_on_what_our_webhook_format_says(hook, prod, clock):
    with Webhook() as behind:
        try:
            alertmanager = Alertmanager(behind.url)
        except MissingProgram as missing:
            pytest.skip(str(missing))
        with alertmanager:
            save_receiver("am", format="alertmanager", url=alertmanager.url)
            burn(target=prod, detail="p99 is 3 s")
            deliver_due()
            theirs, (ours,) = wait_for(lambda: behind.accepted)[0], hook.accepted
            assert (ours.keys(), ours["alerts"][0].keys()) == (theirs.keys(), theirs["alerts"][0].keys())
            for name in ("version", "status", "groupLabels", "commonLabels", "commonAnnotations"):
                assert ours[name] == theirs[name]
            assert ours["alerts"][0]["endsAt"] == theirs["alerts"][0]["endsAt"]

            alertmanager.stop()
            assert alertmanager.start().firing() == []
            Receiver.objects.update(refreshed_at=timezone.now() - timedelta(minutes=2))
            deliver_due()
            assert len(alertmanager.firing()) == 1
            wait_for(lambda: len(behind.accepted) == 2)

            resolve("a")
            deliver_due()
            wait_for(lambda: behind.heard()[-1] == RESOLVED)


def test_email_is_threaded_and_a_title_cannot_add_a_header():
    with MailServer() as server:
        save_receiver("mail", url=f"smtp://127.0.0.1:{server.port}", **MAIL)
        burn(title="Zu spät\r\nBcc: c@example.com", detail="p99 ≤ 2 s was missed")
        resolve("a")
        deliver_due()
    (recipients, fired), (_, resolved) = server.messages
    assert recipients == ["a@example.com", "b@example.com"]
    assert (fired["Subject"], fired["Bcc"]) == ("[ticket] Zu spät Bcc: c@example.com", None)
    assert "p99 ≤ 2 s was missed" in fired.get_content()
    assert resolved["In-Reply-To"].strip() == fired["Message-ID"].strip()


@pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH")
@pytest.mark.parametrize("scheme", ["smtp+starttls", "smtps"])
def test_email_logs_in_over_tls_to_a_server_that_it_trusts(scheme, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(tls)
    options = {"ssl_context": tls, "auth_require_tls": False} if scheme == "smtps" else {"tls_context": tls}
    with MailServer(auth_required=True, **options) as server:

        def try_with(password):
            send_test(save_receiver("mail", url=f"{scheme}://sre:{password}@localhost:{server.port}", **MAIL))

        with pytest.raises(delivery.Undelivered, match="CERTIFICATE_VERIFY_FAILED"):
            try_with("p%40ss")
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        with pytest.raises(delivery.Undelivered, match="user name and password"):
            try_with("wrong")
        try_with("p%40ss")
    assert len(server.messages) == 1


def test_one_unknown_mailbox_is_reported_and_the_others_get_one_copy(clock):
    with MailServer() as server:
        to = ["a@example.com", "nobody@example.com"]
        save_receiver("mail", url=f"smtp://127.0.0.1:{server.port}", **MAIL | {"to": to})
        burn()
        for _ in range(2):
            deliver_due()
            clock.skip(minutes=5)
    assert (len(server.messages), "nobody@example.com" in Delivery.objects.get().note) == (1, True)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"url": "hooks.example.com/x"}, "starts with https://"),
        ({"url": "http://example.com:99999/"}, "starts with https://"),
        ({"url": "https://example.com/a b"}, "starts with https://"),
        ({"url": None}, "starts with https://"),
        ({"format": "fax"}, "not known"),
        ({"target_names": ["absent"]}, "no target"),
        (MAIL | {"url": "smtp://u:p@mail.example.com"}, "unencrypted"),
        (MAIL | {"url": "smtp://localhost", "to": ["sre"]}, "not an email address"),
        (MAIL | {"url": "smtp://localhost", "sender": ""}, "one sender"),
    ],
)
def test_a_receiver_that_cannot_work_is_refused(values, complaint):
    with pytest.raises(BadInput, match=complaint):
        save_receiver("team", **{"format": "slack", "url": "https://example.com/x"} | values)
    assert not Receiver.objects.exists()


def test_a_forbidden_address_is_refused_when_it_is_entered_and_when_it_is_called(hook, monkeypatch):
    """Our own servers stand in for the forbidden network, so nothing else is called if the check fails."""
    with MailServer() as server:
        mail = save_receiver("mail", url=f"smtp://localhost:{server.port}", **MAIL)
        monkeypatch.setattr(addresses, "is_forbidden", lambda text: text == "127.0.0.1")
        with pytest.raises(BadInput, match="never calls"):
            save_receiver("other", format="slack", url=hook.url)
        for receiver in (mail, Receiver.objects.get(name="team")):
            with pytest.raises(delivery.Undelivered, match="never calls"):
                send_test(receiver)
    assert (hook.paths, server.messages) == ([], [])


def test_an_admin_adds_edits_and_tries_a_receiver_and_its_url_shows_nowhere(admin_client):
    with Webhook() as hook:
        fields = {"name": "team", "format": "slack", "url": hook.url, "least_severity": "info", "is_enabled": "on"}
        assert admin_client.post("/alerts/receivers/new/", fields).status_code == 302
        taken = admin_client.post("/alerts/receivers/new/", fields)
        path = f"/alerts/receivers/{Receiver.objects.get().pk}"
        assert admin_client.post(f"{path}/edit/", fields | {"url": "", "format": "webhook"}).status_code == 302
        assert "accepted the test" in admin_client.post(f"{path}/test/", follow=True).text
        hook.answers = [(404, {})] * 2
        assert "HTTP 404" in admin_client.post(f"{path}/test/", follow=True).text
        alert = burn()
        assert heard(hook) == [("test", "firing")]
    pages = ["/alerts/", alert.get_absolute_url(), "/alerts/receivers/", f"{path}/edit/", "/audit/"]
    pages.append("/alerts/receivers/deliveries/")
    stored = json.dumps([*Receiver.objects.values(), *Entry.objects.values(), *Delivery.objects.values()], default=str)
    assert "has that name already" in taken.text
    for query, count in {"q=team&state=waiting&sort=receiver": 1, "state=delivered": 0, "q=nobody": 0}.items():
        assert len(admin_client.get(f"/alerts/receivers/deliveries/?{query}").context["page"]) == count
    for query, count in {"q=team&state=on&sort=newest": 1, "format=slack": 0, "state=off": 0, "q=nobody": 0}.items():
        assert len(admin_client.get(f"/alerts/receivers/?{query}").context["page"]) == count
    assert "not reaching team" in admin_client.get("/alerts/").text
    assert "s3cret" not in stored + taken.text + "".join(admin_client.get(page).text for page in pages)
    with acting_as(Actor("olga", "page", Role.OPERATOR)), pytest.raises(BadInput, match="Only an admin"):
        save_receiver("team", format="slack", url=None)


def test_an_operator_silences_an_alert_from_its_page(operator_client):
    alert = burn(title="<b>slow</b>")
    page = operator_client.post("/alerts/silences/new/", {"alert": alert.pk, "duration_s": "2h"}, follow=True).text
    assert ("Silenced until" in page, "<b>slow" in page) == (True, False)
    page = operator_client.post(f"/alerts/silences/{Silence.objects.get().pk}/end/", follow=True).text
    assert "Silenced until" not in page


def change(target):
    load = Load(concurrency=1, requests=1)
    values = {"slo": parse_slo(["e2e:p99<=5s"]), "workload": SHORT, "load": load, "watch": "probe"}
    return {"target": target, "changes": {"max_num_seqs": 16}, "created_by": "ada"} | values


def ended_rollout(target):
    rollout = start_rollout(**change(target))
    rollout.row().update(state=State.COMPLETED, step=Step.WATCHING, ended_at=timezone.now())
    return rollout


def test_the_team_hears_each_outcome_of_a_rollout(hook, prod):
    settle(ended_rollout(prod), prod, Outcome.ROLLED_BACK, "It missed the SLO.")
    settle(paused := ended_rollout(prod), prod, Outcome.PAUSED, "")
    look_for_changes()
    assert heard(hook) == [("rollout_rolled_back", "firing"), ("rollout_paused", "firing")]
    promote(paused, by="ada")
    assert heard(hook)[2:] == [("rollout_paused", "resolved"), ("rollout_promoted", "firing")]
    assert "max_num_seqs 16. It missed the SLO." in hook.accepted[0]["commonAnnotations"]["description"]


def test_a_failed_rollback_pages_until_the_target_serves_or_is_stopped(prod):
    for mend in (lambda: restored.send(None, target=prod), Server.objects.all().delete):
        concluded.send(None, rollout=ended_rollout(prod))
        look_for_changes()
        assert list(firing().values_list("kind", "severity")) == [("target_down", "page")]
        mend()
        look_for_changes()
        assert not firing().exists()


def test_a_server_that_cannot_be_started_again_pages_once(prod):
    for _ in range(2):
        upkeep = start_upkeep(prod, created_by="the reconciler")
        upkeep.row().update(state=State.FAILED, error="Out of memory", ended_at=timezone.now())
        look_for_changes()
    assert firing().get().detail == "Out of memory"
    restored.send(None, target=prod)
    look_for_changes()
    assert (Alert.objects.count(), firing().count()) == (1, 0)


def test_a_proposal_is_an_alert_once_it_has_waited_and_until_it_is_decided(hook, prod, clock):
    proposal = proposals.propose(**change(prod))
    look_for_changes()
    assert heard(hook) == []
    clock.skip(minutes=3)
    look_for_changes()
    proposals.reject(proposal, by="ada")
    look_for_changes()
    assert heard(hook) == [("proposal_waiting", "firing"), ("proposal_waiting", "resolved")]


def receiver_form(client, receiver):
    """What a browser would post if the edit page were saved untouched."""
    form = client.get(f"/alerts/receivers/{receiver.pk}/edit/").context["form"]
    return {field.name: field.value() for field in form if field.value() not in (None, False)}


def test_a_receiver_follows_its_target_through_a_rename(prod):
    with Webhook() as hook:
        save_receiver("pager", format="webhook", url=hook.url, target_names=["prod"])
        burn("before", prod)
        prod.name = "prod-eu"
        prod.save()
        burn("after", prod)
        burn("other", Target.objects.create(name="prod", url="http://127.0.0.1:1"))
        resolve("before")
        deliver_due()
    told = [(each["commonLabels"]["key"], each["commonLabels"]["target"]) for each in hook.accepted]
    assert told == [("before", "prod"), ("after", "prod-eu"), ("before", "prod")]
    assert Receiver.objects.get().target_names == ["prod-eu"]


def test_saving_the_receiver_of_a_deleted_target_does_not_widen_it(admin_client):
    gone = Target.objects.create(name="gone", url="http://127.0.0.1:1")
    receiver = save_receiver("pager", format="webhook", url="http://127.0.0.1:1", target_names=["gone"])
    gone.delete()
    assert "no such target" in admin_client.get("/alerts/receivers/").text
    assert 'value="gone"' in admin_client.get(f"/alerts/receivers/{receiver.pk}/edit/").text
    saved = admin_client.post(f"/alerts/receivers/{receiver.pk}/edit/", receiver_form(admin_client, receiver))
    assert (saved.status_code, Receiver.objects.get().target_names) == (302, ["gone"])


def test_the_silence_of_an_alert_that_has_just_resolved_covers_only_its_return(operator_client, hook):
    alert = burn("flapping")
    resolve("flapping")
    assert f'value="{alert.pk}" selected' in operator_client.get(f"/alerts/silences/new/?alert={alert.pk}").text
    operator_client.post("/alerts/silences/new/", {"alert": alert.pk, "duration_s": "2h"})
    burn("flapping")
    burn("another")
    deliver_due()
    assert [each["commonLabels"]["key"] for each in hook.accepted] == ["another"]


def test_the_page_silences_everything_only_when_asked_to(operator_client):
    page = operator_client.post("/alerts/silences/new/?alert=999", {"duration_s": "2h"})
    assert ("or else tick this" in page.text, Silence.objects.count()) == (True, 0)
    operator_client.post("/alerts/silences/new/", {"duration_s": "2h", "everything": "on"})
    assert Silence.objects.get().covers(burn(), timezone.now())


def test_a_silence_that_could_match_nothing_is_refused(prod):
    with pytest.raises(BadInput, match=r"'regresion' is not known. Use one of: .*regression"):
        add_silence(duration_s=60, kind="regresion")
    with pytest.raises(BadInput, match="would silence nothing"):
        add_silence(duration_s=60, alert=burn(), target=prod)
    assert add_silence(duration_s=60, kind=" regression ").kind == "regression"


def test_every_kind_in_the_manual_can_be_silenced():
    page = (Path(__file__).parents[2] / "docs/reference/monitoring.md").read_text()
    table = re.search(r"\| Kind \|.*?\n\n", page, re.DOTALL)[0]
    named = {kind for row in table.splitlines() for kind in re.findall(r"`(\w+)`", row[: row.find("|", 1)])}
    assert named == set(KINDS)


@pytest.mark.parametrize("name", ["=?utf-8?q?a=0D=0AX-Extra:_yes?=", "=?utf-8?b?YQ0KWC1FeHRyYTogeWVz?= " + "é" * 60])
def test_a_name_that_looks_encoded_stays_text_in_an_email(name):
    with MailServer() as server:
        save_receiver("mail", url=f"smtp://127.0.0.1:{server.port}", **MAIL)
        burn(target=Target.objects.create(name=name, url="http://127.0.0.1:1"))
        deliver_due()
    ((_, message),) = server.messages
    assert (message["Subject"].strip(), message["X-Extra"]) == (f"[ticket] {name}: Too slow", None)
    with pytest.raises(BadInput, match="not an email address"):
        save_receiver("mail", url=None, **MAIL | {"to": ["=?utf-8?q?a=0D=0AX=3Ay?=@example.com"]})


def test_links_lead_to_where_the_console_last_started(settings, tmp_path):
    settings.ADDRESS_FILE = tmp_path / "address"
    settings.ADDRESS_FILE.write_text("http://127.0.0.1:8123\n")
    assert console_url() == "http://127.0.0.1:8123"
