"""What else changes when a row is deleted. The apps that depend on it answer, from the layers above."""

from django.db.models import Model
from django.dispatch import Signal

removal_checked = Signal()  # With `row`, from its model. A receiver answers with a list of sentences.


def removal_warnings(row: Model) -> list[str]:
    return [each for _, sentences in removal_checked.send(type(row), row=row) for each in sentences or ()]
