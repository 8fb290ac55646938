from argparse import Namespace

from benchmarks.errors import BadInput
from console.alerts import receivers, services
from console.alerts.models import Alert, Receiver
from console.alerts.services import alert_numbered, firing
from console.alerts.summaries import alert_json, receiver_json, silence_json
from console.cli import output
from console.cli.terminal import STANDARD_STREAM, terminal
from console.targets.selectors import target_named

_MOST_EARLIER = 200


def listing(options: Namespace) -> int:
    in_force = services.silences_in_force()
    groups = [firing(), Alert.objects.exclude(resolved_at=None)[: _MOST_EARLIER * options.all]]
    alerts = [alert_json(each, in_force) for rows in groups for each in rows.prefetch_related("deliveries__receiver")]
    if options.json:
        output.print_json({"alerts": alerts, "silences": list(map(silence_json, in_force))})
        return 0
    if alerts:
        rows = (
            [
                str(each["alert"]),
                "silenced" if each["silenced_until"] else each["state"],
                each["severity"],
                each["title"],
            ]
            for each in alerts
        )
        output.print_table(["Alert", "State", "Severity", "What"], rows, text_columns=4)
    else:
        output.say("Nothing is firing.")
    for each in in_force:
        covered = (
            " ".join(filter(None, [each.key or each.kind, f"on {each.target}" if each.target else ""])) or "everything"
        )
        output.say(f"{each}: {covered}, until {each.ends_at:%Y-%m-%d %H:%M} UTC. {each.reason}")
    return 0


def silence(options: Namespace) -> int:
    added = services.add_silence(
        duration_s=options.duration_s,
        alert=None if options.alert is None else alert_numbered(options.alert),
        target=None if options.target is None else target_named(options.target),
        kind=options.kind,
        reason=options.reason,
    )
    return output.answer(options, silence_json(added), f"{added} lasts until {added.ends_at:%Y-%m-%d %H:%M} UTC.")


def unsilence(options: Namespace) -> int:
    services.end_silence(options.silence)
    return output.answer(options, {"silence": options.silence, "ended": True}, f"Ended silence {options.silence}.")


def add_receiver(options: Namespace) -> int:
    if not options.replace and Receiver.objects.filter(name=options.name.strip()).exists():
        raise BadInput(f"There is a receiver {options.name!r} already. Choose another name, or add --replace.")
    receiver = receivers.save_receiver(
        options.name,
        format=options.format,
        url=terminal().standard_input().readline().decode("utf-8-sig", "replace")
        if options.url == STANDARD_STREAM
        else options.url,
        to=options.to,
        sender=options.sender,
        least_severity=options.severity,
        target_names=options.target,
    )
    return output.answer(options, receiver_json(receiver), f"Stored the receiver {receiver}.")


def remove_receiver(options: Namespace) -> int:
    receivers.remove_receiver(receivers.receiver_named(options.name))
    return output.answer(options, {"name": options.name, "removed": True}, f"Removed the receiver {options.name}.")


def try_receiver(options: Namespace) -> int:
    receivers.send_test(receivers.receiver_named(options.name))
    return output.answer(options, {"name": options.name, "delivered": True}, f"{options.name} accepted the test.")


def list_receivers(options: Namespace) -> int:
    found = list(map(receiver_json, Receiver.objects.all()))
    rows = (
        [each["name"], each["format"], each["address"], each["severity"], ", ".join(each["targets"]) or "all"]
        for each in found
    )
    headings = ["Name", "Format", "Goes to", "From severity", "Targets"]
    none = "No receivers yet. Add one with: tailtuner receiver add"
    return output.answer_with_table(options, {"receivers": found}, headings, rows, if_empty=none)
