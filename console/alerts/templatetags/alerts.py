"""What any page may say of alerts."""

from django import template

from console.alerts.models import Alert, Receiver

register = template.Library()


@register.simple_tag
def count_firing() -> int:
    return Alert.objects.filter(resolved_at=None).count()


@register.simple_tag
def has_receiver() -> bool:
    return Receiver.objects.filter(is_enabled=True).exists()
