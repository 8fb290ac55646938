"""Filters for figures that are known only between two bounds."""

from django import template

from benchmarks.monitoring import wording
from console.monitoring.incident import moment

register = template.Library()

register.filter("latency", wording.format_latency)
register.filter("seconds", wording.format_seconds)
register.filter("shares", wording.format_shares)
register.filter("rates", wording.format_rates)
register.filter("burn", wording.format_burn)
register.filter("budget", wording.format_budget)
register.filter("moment", lambda at_s: moment(at_s) if at_s else None)
