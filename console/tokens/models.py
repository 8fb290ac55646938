from django.conf import settings
from django.db import models
from django.utils import timezone

from console.accounts.roles import Role, role_of
from console.audit.tracking import Audited
from console.core.database import fields


class Token(Audited):
    audit_ignores = ("user", "digest", "hint", "created_at", "last_used_at")
    audit_verbs = {"changed": "revoked"}

    user = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE, related_name="tokens")
    name = fields.CharField(max_length=60)
    role = fields.CharField(max_length=16)
    digest = fields.CharField(max_length=64, unique=True)  # Its 256 random bits need no salt and no slow hash.
    hint = fields.CharField(max_length=4)  # Its last characters, to tell which one a pipeline holds.
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()
    revoked_at = models.DateTimeField(null=True, blank=True)
    last_used_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"{self.name} of {self.user}"

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at <= timezone.now() else "active" if self.user.is_active else "disabled"

    @property
    def role_now(self) -> Role:
        """It falls with its user's."""
        return min(Role[self.role.upper()], role_of(self.user)) if self.state == "active" else Role.NONE
