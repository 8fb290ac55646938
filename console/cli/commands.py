"""The commands, in the order in which --help lists them. Nothing here needs Django, so that is instant."""

from typing import Any

from console.cli.alert_commands import add_alerts, add_receivers
from console.cli.bench_commands import add_bench
from console.cli.factsheet_commands import add_factsheet
from console.cli.fleet_commands import (
    add_adopt_key,
    add_backup,
    add_beat,
    add_expire,
    add_restore,
    add_up,
    add_web,
    add_worker,
)
from console.cli.gateway_commands import add_gateway, add_shift
from console.cli.monitor_commands import add_monitor
from console.cli.rollout_commands import add_rollout
from console.cli.run_commands import add_compare, add_export, add_import, add_runs
from console.cli.schedule_commands import add_schedule
from console.cli.settings_commands import add_settings
from console.cli.simulate_commands import add_simulate
from console.cli.study_commands import add_sweep, add_tune
from console.cli.target_commands import add_target
from console.cli.token_commands import add_token
from console.cli.user_commands import add_login_link, add_user
from console.cli.workload_commands import add_workload

_COMMANDS = (
    add_up,
    add_bench,
    add_sweep,
    add_tune,
    add_simulate,
    add_factsheet,
    add_rollout,
    add_gateway,
    add_shift,
    add_monitor,
    add_schedule,
    add_alerts,
    add_receivers,
    add_target,
    add_workload,
    add_settings,
    add_runs,
    add_compare,
    add_export,
    add_import,
    add_user,
    add_login_link,
    add_token,
    add_web,
    add_worker,
    add_beat,
    add_backup,
    add_restore,
    add_expire,
    add_adopt_key,
)


