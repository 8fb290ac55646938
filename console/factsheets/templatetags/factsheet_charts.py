import msgspec
from django import template
from django.utils.safestring import mark_safe

from console.factsheets.blocks import Chart
from console.factsheets.charts import chart_svg

register = template.Library()


@register.filter
def svg(chart: Chart, is_wide: bool) -> str:
    return mark_safe(chart_svg(chart, is_wide=is_wide))  # It escapes its own text.


@register.filter
def as_json(chart: Chart) -> str:
    return msgspec.json.encode(chart).decode()
