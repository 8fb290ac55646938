from argparse import Namespace
from dataclasses import asdict
from pathlib import PurePath

import msgspec

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.files.document import open_document
from benchmarks.files.options import options_among
from benchmarks.workloads.spec import Workload
from console.cli import inputs, output
from console.cli.exits import BY_VERDICT
from console.cli.progress import follow
from console.cli.terminal import terminal
from console.jobs.models import State
from console.runs.summaries import scenario_facts
from console.targets.selectors import target_named
from console.whatif import bases
from console.whatif import summaries as presenting
from console.whatif.engines import parse_knobs
from console.whatif.models import WhatIf
from console.whatif.question import DEFAULT_SEED, Basis, Capacity, Question, ScenarioFile, Simulation
from console.whatif.scenario_files import shipped_names, shipped_scenarios, shipped_text
from console.whatif.services import ask
from tuner.policies.settings import parse_policies
from tuner.simulator.fleet import Fleet

_FLEET_FLAGS = ("replicas", "batching", "fallback_replicas", "fallback_speed")
_ENGINE_FLAGS = {"fit", "run", "target", "profile", "token_ms", "set"}
_TRACE_FLAGS = {"trace", "workload", "speed", "time_unit", "date_order", "decimal"}
_SCENARIO_FLAGS = {"scenario", "seed", "json", *_ENGINE_FLAGS, *_TRACE_FLAGS}


def simulate(options: Namespace) -> int:
    if what_if := start(options):
        follow(what_if)
    return report(options, what_if)


def start(options: Namespace) -> WhatIf | None:
    if options.list_scenarios or options.print_scenario is not None:
        return None
    knobs, workload, basis = parse_knobs(options.set), inputs.workload_from(options), _basis(options)
    return ask(
        _simulation(options, basis, workload) if options.scenario is None else _scenario_file(options, workload),
        basis=basis and msgspec.structs.replace(basis, model=options.model or basis.model),
        knobs=knobs,
        workload=workload,
        slo=inputs.slo_from(options),
        **inputs.job_owner(),
    )


def report(options: Namespace, what_if: WhatIf | None) -> int:
    if options.list_scenarios:
        return _list_scenarios(as_json=options.json)
    if what_if is None:
        output.write(shipped_text(options.print_scenario))
        return 0
    if not (what_if.run or what_if.plan or what_if.findings):
        raise CannotMeasure(f"{what_if} was stopped before it had simulated anything.")
    if options.json:
        output.print_json(presenting.answer_json(what_if))
    else:
        _print_answer(what_if)
    return BY_VERDICT["inconclusive" if what_if.state == State.STOPPED else presenting.verdict_of(what_if)]


def _basis(options: Namespace) -> Basis | None:
    if options.fit is not None:
        return bases.file_basis(**inputs.file_named(options.fit), options=options_among(vars(options)))
    if options.run:
        return bases.runs_basis(options.run)
    if options.target is not None:
        return bases.target_basis(target_named(options.target))
    if options.profile is not None:
        return bases.profile_basis(options.profile)
    return None if options.token_ms is None else bases.textbook_basis(options.token_ms)


def _simulation(options: Namespace, basis: Basis | None, workload: Workload) -> Question:
    shorthands = [f"{name}={value}" for name in ("bins", "lengths") if (value := getattr(options, name)) is not None]
    fleet = Fleet(**{name: value for name in _FLEET_FLAGS if (value := getattr(options, name)) is not None})
    load = inputs.load_from(options, workload, default_seed=DEFAULT_SEED)
    policies, price = parse_policies([*options.policy, *shorthands]), options.price_per_hour
    if not options.capacity:
        if price is not None:
            raise BadInput("--price-per-hour prices a capacity plan. Add --capacity, or leave it out.")
        return Simulation(load=load, fleet=fleet, policies=policies)
    if options.replicas is not None:
        raise BadInput("--capacity finds the number of replicas. Leave --replicas out.")
    price = basis.price_per_hour if basis and price is None else price
    return Capacity(load=load, fleet=fleet, policies=policies, price_per_hour=price)


def _scenario_file(options: Namespace, workload: Workload) -> ScenarioFile:
    given = [name for name, value in vars(options).items() if value != options.default_of(name)]
    if ignored := next((name for name in given if name not in _SCENARIO_FLAGS), None):
        raise BadInput(
            f"--{ignored.removeprefix('trace_').replace('_', '-')} does not apply to a scenario, which sets that "
            "itself. Print it with --print-scenario NAME, and edit the file."
        )
    if options.workload and not workload.is_trace:
        raise BadInput(f"The workload {options.workload!r} has no trace. Give one that has, or edit the scenario.")
    return ScenarioFile(text=_scenario_text(options.scenario), speed=options.speed, seed=options.seed)


def _scenario_text(name: str) -> str:
    is_bare_name = PurePath(name).stem == name
    if name in shipped_names() or (is_bare_name and not terminal().has_file(name)):
        return shipped_text(name)
    return open_document(terminal().source(name), name).data.decode()


def _list_scenarios(*, as_json: bool) -> int:
    scenarios = shipped_scenarios()
    if as_json:
        output.print_json({"scenarios": [asdict(each) for each in scenarios]})
    else:
        output.print_table(["Name", "Experiment"], ([each.name, each.title] for each in scenarios), text_columns=2)
        output.say("Run one with --scenario NAME, or print it with --print-scenario NAME.", "dim")
    return 0


def _print_answer(what_if: WhatIf) -> None:
    run, plan, findings = what_if.run, what_if.plan, what_if.findings
    if findings:
        output.say(f"{findings['title']} (simulated)", "bold")
        for sentence in findings["reading"]:
            output.say(sentence)
        _print_table(presenting.findings_table(findings))
        output.say(findings["setup"])
        output.print_facts([("Twin", what_if.twin["summary"])] if what_if.twin else [])
    elif plan:
        output.say_verdict(presenting.summary_of(what_if), presenting.verdict_of(what_if))
        output.print_facts((label, f"{figure} {note}") for label, figure, note in presenting.plan_facts(plan))
        _print_table(presenting.plan_table(plan))
        facts = scenario_facts(run.report) if run and run.report else []
        output.print_facts(fact for fact in facts if fact[0] != "Replicas")
    elif run and run.report:
        output.print_report(run.report)
        return output.say(f"Stored as run {run.pk}.", "dim")
    output.print_warnings(presenting.warnings_of(what_if))
    output.say(f"Stored as what-if {what_if.pk}{f', with run {run.pk}' if run else ''}.", "dim")


def _print_table(whole: presenting.AnswerTable) -> None:
    for table in whole.parts():
        verdicts = int(table.has_verdicts)
        rows = [
            [row.label, *[": ".join(filter(None, [row.verdict, row.note]))] * verdicts, *row.cells]
            for row in table.rows
        ]
        output.print_table([table.subject, *["Verdict"] * verdicts, *table.headings], rows, text_columns=1 + verdicts)
