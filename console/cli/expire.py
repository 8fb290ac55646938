"""`tailtuner expire`: does now what beat does every ten minutes."""

from argparse import Namespace
from datetime import timedelta

from console.cli import output
from console.retention.services import all_rules, check_settings, count_due, expire


def expire_now(options: Namespace) -> int:
    check_settings()
    outcome, apply = ("due", count_due) if options.dry_run else ("expired", expire)
    results = [(rule, rule.kept_for and rule.kept_for / timedelta(days=1), apply(rule)) for rule in all_rules()]
    if options.json:
        output.print_json({rule.name: {"days": days, "unit": rule.unit, outcome: n} for rule, days, n in results})
        return 0
    rows = (
        [rule.name, rule.variable, f"{days:g}" if days else "forever", f"{rule.unit}: {count:,}"]
        for rule, days, count in results
    )
    output.print_table(["What", "Setting", "Days kept", outcome.capitalize()], rows, text_columns=2)
    return 0
