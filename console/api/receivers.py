from typing import Literal

from django.http import HttpRequest
from pydantic import Field

from console.accounts.roles import Role
from console.alerts import receivers
from console.alerts.models import Receiver
from console.alerts.summaries import receiver_json
from console.api.alerts import Severity
from console.api.errors import found
from console.api.routing import Resource, Subject
from console.api.schemas import In, Json, Out, Search, Text, Texts

router = Subject("Receivers", least=Role.ADMIN)


class ReceiverIn(In):
    format: Literal["slack", "webhook", "alertmanager", "email"]
    url: Text | None = Field(None, description="A secret. If it is left out, the stored one stays.")
    to: Texts = Field([], description="An email's recipients.")
    sender: Text = Field("", description="An email's sender.")
    severity: Severity = Field("info", description="The lowest severity that it gets.")
    targets: Texts = Field([], description="Whose alerts it gets. By default, all.")
    enabled: bool = True


class ReceiverOut(Out):
    name: str
    format: str
    address: str = Field(description="The URL's host alone, or the email addresses.")
    severity: Severity
    targets: list[str]
    enabled: bool


@router.post("/receivers/{path:name}/test", response={204: None})
def test_receiver(request: HttpRequest, name: str) -> None:
    """Send a receiver a test.
    If it does not arrive, the status is 424.
    """
    receivers.send_test(found(receivers.receiver_named, name))


@router.put("/receivers/{path:name}", response=ReceiverOut)
def save_receiver(request: HttpRequest, name: str, body: ReceiverIn) -> Json:
    """Store a receiver, or replace one."""
    same = body.model_dump(include={"format", "url", "to", "sender"})
    hears: Json = {"least_severity": body.severity, "target_names": body.targets, "is_enabled": body.enabled}
    return receiver_json(receivers.save_receiver(name, **same, **hears))


_receivers = Resource(router, "/receivers/{path:name}", ReceiverOut, receiver_json, receivers.receiver_named)
_receivers.lists("List where alerts go.", Receiver.objects.all, Search)
_receivers.deletes("Delete a receiver.", receivers.remove_receiver)
