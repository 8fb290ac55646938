from django import template
from django.template.context import RequestContext
from django.urls import reverse
from django.utils.html import format_html

register = template.Library()


@register.simple_tag(takes_context=True)
def nav_link(context: RequestContext, url_name: str, label: str) -> str:
    url = reverse(url_name)
    path = context["request"].path
    current = "page" if path == url or (url != "/" and path.startswith(url)) else "false"
    return format_html('<a href="{}" aria-current="{}">{}</a>', url, current, label)
