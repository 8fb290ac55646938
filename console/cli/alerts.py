from argparse import Namespace
from typing import Any

from benchmarks.errors import BadInput
from console.alerts import receivers, services
from console.alerts.models import Alert, Receiver
from console.alerts.services import alert_numbered, firing
from console.alerts.summaries import alert_json, receiver_json, silence_json
from console.cli import output
from console.cli.terminal import STANDARD_STREAM, terminal
from console.targets.selectors import target_named

_MOST_EARLIER = 200


def listing(options: Namespace) -> None:
    in_force = services.silences_in_force()
    groups = [firing(), Alert.objects.exclude(resolved_at=None)[: _MOST_EARLIER * options.all]]
    alerts = [alert_json(each, in_force) for rows in groups for each in rows.prefetch_related("deliveries__receiver")]
    if options.json:
        return output.print_json({"alerts": alerts, "silences": list(map(silence_json, in_force))})
    if alerts:
        output.print_table(["Alert", "State", "Severity", "What"], map(_cells, alerts), text_columns=4)
    else:
        output.say("Nothing is firing.")
    for each in in_force:
        covered = " ".join(filter(None, [each.key or each.kind, f"on {each.target}" if each.target else ""]))
        output.say(f"{each}: {covered or 'everything'}, until {each.ends_at:%Y-%m-%d %H:%M} UTC. {each.reason}")


def _cells(alert: dict[str, Any]) -> list[Any]:
    state = "silenced" if alert["silenced_until"] else alert["state"]
    return [alert["alert"], state, alert["severity"], alert["title"]]


def silence(options: Namespace) -> None:
    alert = None if options.alert is None else alert_numbered(options.alert)
    target = None if options.target is None else target_named(options.target)
    added = services.add_silence(
        duration_s=options.duration_s, alert=alert, target=target, kind=options.kind, reason=options.reason
    )
    output.answer(options, silence_json(added), f"{added} lasts until {added.ends_at:%Y-%m-%d %H:%M} UTC.")


def unsilence(options: Namespace) -> None:
    services.end_silence(options.silence)
    output.answer(options, {"silence": options.silence, "ended": True}, f"Ended silence {options.silence}.")


def add_receiver(options: Namespace) -> None:
    if not options.replace and Receiver.objects.filter(name=options.name.strip()).exists():
        raise BadInput(f"There is a receiver {options.name!r} already. Choose another name, or add --replace.")
    if (url := options.url) == STANDARD_STREAM:
        url = terminal().standard_input().readline().decode("utf-8-sig", "replace")
    given = {name: getattr(options, name) for name in ("format", "to", "sender")}
    hears = {"least_severity": options.severity, "target_names": options.target}
    receiver = receivers.save_receiver(options.name, url=url, **given, **hears)
    output.answer(options, receiver_json(receiver), f"Stored the receiver {receiver}.")


def remove_receiver(options: Namespace) -> None:
    receivers.remove_receiver(receivers.receiver_named(options.name))
    output.answer(options, {"name": options.name, "removed": True}, f"Removed the receiver {options.name}.")


def try_receiver(options: Namespace) -> None:
    receivers.send_test(receivers.receiver_named(options.name))
    output.answer(options, {"name": options.name, "delivered": True}, f"{options.name} accepted the test.")


def list_receivers(options: Namespace) -> None:
    found = list(map(receiver_json, Receiver.objects.all()))
    rows = (
        [each["name"], each["format"], each["address"], each["severity"], ", ".join(each["targets"]) or "all"]
        for each in found
    )
    headings = ["Name", "Format", "Goes to", "From severity", "Targets"]
    none = "No receivers yet. Add one with: tailtuner receiver add"
    output.answer_with_table(options, {"receivers": found}, headings, rows, if_empty=none)
