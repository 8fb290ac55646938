from typing import Any

from django import forms
from django.contrib.auth.forms import AuthenticationForm, PasswordChangeForm
from django.contrib.auth.models import User
from django.db import transaction

from console.accounts import services
from console.accounts.roles import current_actor, granted_role, role_choices, role_named
from console.accounts.throttling import counting_failure
from console.core.forms import SectionedForm, secret_input


class LoginForm(AuthenticationForm):
    def clean(self) -> dict[str, Any]:
        if self.errors:  # No password is checked, so this must not count as a success.
            return self.cleaned_data
        with counting_failure(self.cleaned_data["username"], current_actor().address):
            return super().clean()


class OwnPasswordForm(PasswordChangeForm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        first, again = self.fields["new_password1"], self.fields["new_password2"]
        first.help_text = "At least 8 characters, and hard to guess. Your other sessions will end."
        again.label, again.help_text = "New password again", ""

    def clean_old_password(self) -> str:
        with counting_failure(self.user.get_username(), current_actor().address):
            return super().clean_old_password()


class UserForm(SectionedForm):
    name = forms.CharField(max_length=150, help_text="For single sign-on, exactly as the proxy sends it.")
    role = forms.ChoiceField(widget=forms.RadioSelect, initial="viewer", choices=role_choices())
    password = forms.CharField(
        required=False, strip=False, widget=secret_input(), help_text="Leave it blank for single sign-on."
    )
    forget_password = forms.BooleanField(label="Remove the password, for single sign-on", required=False)
    is_disabled = forms.BooleanField(
        label="Disabled: cannot log in", required=False, help_text="It ends their sessions, links and tokens for good."
    )

    def __init__(self, *args: Any, user: User | None) -> None:
        super().__init__(*args)
        self._user, self.is_edit = user, user is not None
        if not (user and user.has_usable_password()):
            del self.fields["forget_password"]
        if user:
            del self.fields["name"]
            self.initial = {"role": str(granted_role(user)), "is_disabled": not user.is_active}
            self.fields["password"].label = "New password"
            self.fields["password"].help_text = "Blank changes nothing."
        else:
            del self.fields["is_disabled"]

    @transaction.atomic
    def save(self) -> User:
        data = self.cleaned_data
        role, password = role_named(data["role"]), data["password"] or None
        if self._user is None:
            return services.add_user(data["name"], role=role, password=password)
        services.change_user(self._user, role=role, is_active=not data["is_disabled"])
        if password or data.get("forget_password"):
            services.set_password(self._user, password)
        return self._user
