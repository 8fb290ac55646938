"""Idempotency keys, once nobody can still be retrying."""

from console.api.models import KeyedCall
from console.core.retention import Rule

RULES = [Rule("calls", "keys", default_days=7, due=lambda before: [KeyedCall.objects.filter(created_at__lt=before)])]
