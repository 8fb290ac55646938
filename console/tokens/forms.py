from django import forms

from console.accounts.roles import Role, current_actor, role_choices
from console.core.forms import SectionedForm
from console.tokens.services import MOST_DAYS


class TokenForm(SectionedForm):
    name = forms.CharField(max_length=60, help_text="What it is for. The audit log names it.")
    days = forms.IntegerField(label="Expires in (days)", initial=90, min_value=1, max_value=MOST_DAYS)
    role = forms.ChoiceField(
        widget=forms.RadioSelect, initial=str(Role.VIEWER), choices=lambda: role_choices(current_actor().role)
    )
