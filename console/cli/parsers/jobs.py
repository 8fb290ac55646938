"""The flags of the commands that start jobs, and of those that show their results."""

from console.cli.parsers.flags import (
    Commands,
    add_cost_limit,
    add_flags,
    add_json,
    add_load,
    add_reading,
    add_server,
    add_slo,
    day,
)
from console.rollouts.requests import RolloutRequest
from console.runs.requests import BenchmarkRequest
from console.studies.requests import StudyRequest, SweepRequest
from console.targets.requests import Footprint, TargetRequest
from console.whatif.requests import SimulationRequest


def add_bench(commands: Commands) -> None:
    parser = commands.add("bench", "bench:bench", "run a benchmark: measure latency and goodput at one load").examples(
        "# 8 users for 30 seconds",
        "tailtuner bench --url http://localhost:8001 --concurrency 8",
        "# Gate a deploy: exit status 99 if the SLO is missed at 20 req/s",
        "tailtuner bench --url http://localhost:8001 --rate 20 --duration 2m --slo 'e2e:p99<=2s' --json",
        "# Replay ten minutes of a trace at twice its speed",
        "tailtuner bench --url http://localhost:8001 --trace trace.csv --from 1h --to 70m --speed 2",
        "# Energy, idle power and carbon, from the GPUs of this machine",
        "tailtuner bench --url http://localhost:8001 --rate 20 --power-url nvml --idle 10s --grid-intensity 380",
    )
    add_server(parser, BenchmarkRequest)
    add_load(parser, BenchmarkRequest)
    gate = parser.add_argument_group("in a pipeline")
    gate.add_argument(
        "--baseline", type=int, metavar="RUN", help="exit 99 if this run is worse than RUN by more than noise"
    )
    add_cost_limit(gate, "how much more the same work may cost than in the --baseline run (default 5%%)")
    gate.add_argument("--junit", metavar="FILE", help="write JUnit XML, with a test for each objective")
    gate.add_argument("--markdown", metavar="FILE", help="append a Markdown summary, for a pull request")


def add_sweep(commands: Commands) -> None:
    parser = commands.add("sweep", "studies:sweep", "measure a series of loads, and find where latency bends").examples(
        "tailtuner sweep --url http://localhost:8001 --concurrency 1,2,4,8,16,32",
        "tailtuner sweep --url http://localhost:8001 --rate 5..40 --points 8 --slo 'e2e:p99<=2s'",
    )
    add_server(parser, SweepRequest)
    add_load(parser, SweepRequest, without=("concurrency", "rate_rps"))


def add_tune(commands: Commands) -> None:
    parser = commands.add("tune", "studies:tune", "find the settings with the most goodput within an SLO").examples(
        "# With no GPU, on the simulated server",
        "tailtuner tune --launch 'tailtuner-emulator serve demo' --slo 'e2e:p99<=1s' --budget 90s",
        "# Choose the knobs and the baseline",
        "tailtuner tune --launch 'vllm serve MODEL' --slo 'e2e:p99<=3s' \\",
        "    --knob concurrency=2..64 --knob max_num_seqs=8,16,32 --start max_num_seqs=8",
        "# Go on after a pause, a stop or a crash",
        "tailtuner tune --resume 3",
        "# Give it ten minutes more",
        "tailtuner tune --resume 3 --budget 10m",
    )
    add_server(parser, StudyRequest)
    add_load(parser, StudyRequest)
    add_flags(search := parser.add_argument_group("search"), StudyRequest, "search")
    search.add_argument(
        "--resume", type=int, metavar="STUDY", help="continue a study from its last finished trial; --budget adds time"
    )
    add_flags(search, StudyRequest, "climb")


def add_simulate(commands: Commands) -> None:
    summary = "answer a what-if on a simulated server, with no GPU"
    parser = commands.add("simulate", "simulate:simulate", summary).examples(
        "# How would the server that run 3 measured take 20 req/s?",
        "tailtuner simulate --run 3 --rate 20 --duration 10m --slo 'e2e:p99<=2s'",
        "# How many replicas does this trace need at twice its speed, and at what cost?",
        "tailtuner simulate --target prod --trace trace.csv --speed 2 --slo 'ttft:p99<=1s' \\",
        "    --capacity --price-per-hour 2.8",
        "# Would hedging help?",
        "tailtuner simulate --fit records.csv --replicas 8 --rate 100 --policy hedge=on",
        "# List the experiments that ship, run one, and make your own from it",
        "tailtuner simulate --list-scenarios",
        "tailtuner simulate --scenario bins",
        "tailtuner simulate --print-scenario bins > mine.toml",
    )
    engine = parser.add_argument_group("engine")
    add_flags(engine.add_mutually_exclusive_group(), SimulationRequest, "which engine")
    add_flags(engine, SimulationRequest, "engine")
    add_flags(parser.add_argument_group("replicas and policies"), SimulationRequest, "fleet", "fallback")
    questions = parser.add_argument_group("other questions")
    add_flags(other := questions.add_mutually_exclusive_group(), SimulationRequest, "which question")
    other.add_argument("--list-scenarios", action="store_true", help="list the experiments that ship")
    other.add_argument("--print-scenario", metavar="NAME", help="print an experiment's file, to edit")
    add_flags(questions, SimulationRequest, "question")
    add_load(parser, SimulationRequest)


def add_rollout(commands: Commands) -> None:
    summary = "apply new settings to a managed target, and roll them back if they fail"
    parser = commands.add("rollout", "rollouts:rollout", summary).examples(
        "# Exit status 0 if it is promoted, 99 if it is rolled back, and 98 if it waits for a decision",
        "tailtuner rollout --target prod --set max_num_seqs=64 --slo 'e2e:p99<=2s' --rate 10 --duration 1m",
        "# The winner of a study, watched under the traffic that the target gets anyway",
        "tailtuner rollout --target prod --study 3 --real-traffic --duration 10m",
        "# A new version, and the winner of a choice with its command, image and knobs",
        "tailtuner rollout --target prod --image vllm/vllm-openai:v0.11.0 --slo 'e2e:p99<=2s' --real-traffic",
        "tailtuner rollout --target prod --choice 2",
        "# A trace is played in full before and after the change, so choose a busy part of a long one",
        "tailtuner rollout --target prod --study 3 --trace week.csv --from 36h --to 2170m",
        "# Undo",
        "tailtuner target history prod",
        "tailtuner rollout --target prod --return-to 4",
    )
    add_flags(parser, RolloutRequest, "change")
    add_flags(which := parser.add_mutually_exclusive_group(), RolloutRequest, "winner")
    which.add_argument("--return-to", type=int, metavar="SETTING", help="return to settings in the history, unwatched")
    which.add_argument("--promote", type=int, metavar="ROLLOUT", help="keep the new settings of a paused rollout")
    which.add_argument("--roll-back", type=int, metavar="ROLLOUT", help="undo a paused rollout")
    which.add_argument("--watch-again", type=int, metavar="ROLLOUT", help="watch a paused rollout for longer")
    add_load(parser, RolloutRequest)


def add_stored_runs(commands: Commands) -> None:
    parser = commands.add("runs", "runs:listing", "list runs, newest first").examples("tailtuner runs --limit 5")
    parser.add_argument("--limit", type=int, help="how many to list (default 30, or all with --json)")
    add_json(parser)

    parser = commands.add("compare", "runs:compare", "put runs side by side, and compare each with the first")
    parser.examples("tailtuner compare 1 2")
    parser.add_argument("runs", nargs="+", type=int, metavar="RUN", help="the runs' numbers")
    add_cost_limit(parser, "exit 99 if the same work costs that much more than in the first")
    add_json(parser)

    parser = commands.add("export", "runs:export", "write a run's records, one for each request")
    parser.examples("tailtuner export 1 --output run.csv")
    parser.add_argument("run", type=int, help="the run's number")
    parser.add_argument("--format", choices=["csv", "jsonl"], help="the format (default: by the file's ending, or csv)")
    parser.add_argument("--output", metavar="FILE", help="the file to write (default standard output)")
    parser.add_argument("--with-warmup", action="store_true", help="include the warm-up's requests, for a later import")

    summary = "store runs from a records file, or from the results of vllm bench serve, AIPerf or GuideLLM"
    parser = commands.add("import", "runs:import_file", summary)
    parser.examples("tailtuner import result.json --slo 'e2e:p99<=2s'")
    parser.add_argument("file", help="the file to import")
    add_slo(parser)
    add_reading(parser)
    add_json(parser)


def add_factsheet(commands: Commands) -> None:
    summary = "write the AI factsheet of a run, a study, a choice, or a target over a period"
    parser = commands.add("factsheet", "factsheet:factsheet", summary).examples(
        "tailtuner factsheet 1 --format pdf --output factsheet.pdf",
        "# Before and after, with carbon and cost, frozen as a numbered version",
        "tailtuner factsheet --study 1 --grid-intensity 380 --pue 1.2 --price-per-hour 2.8 --publish --output a.html",
        "tailtuner factsheet --target prod --from 2026-11-01 --to 2026-11-30 --format md",
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("run", nargs="?", type=int, metavar="RUN", help="a run's number")
    which.add_argument("--study", type=int, help="a study's number")
    which.add_argument("--choice", type=int, help="a choice's number")
    which.add_argument("--target", metavar="NAME", help="a target, over the period from --from to --to")
    which.add_argument("--published", type=int, metavar="FACTSHEET", help="the number of a published factsheet")
    parser.add_argument(
        "--from", dest="start", type=day, metavar="DATE", help="the first day (default: 30 days before --to)"
    )
    parser.add_argument("--to", dest="end", type=day, metavar="DATE", help="the last day, in UTC (default today)")
    parser.add_argument(
        "--format", choices=["html", "pdf", "json", "md"], help="the format (default: by the file's ending, or md)"
    )
    parser.add_argument("--output", metavar="FILE", help="the file to write (default standard output)")
    parser.add_argument(
        "--paper", choices=["a4", "letter"], default="a4", type=str.lower, help="the page size (default a4)"
    )
    parser.add_argument(
        "--publish", action="store_true", help="also store it as the target's next version, which never changes"
    )
    inputs = parser.add_argument_group("notes and inputs", "Each defaults to the target's own.")
    add_flags(inputs, TargetRequest, "notes")
    add_flags(inputs, Footprint, "server")


def add_workload(commands: Commands) -> None:
    summary = "show the rate, burstiness and lengths in a trace or a file of prompts"
    parser = commands.add("workload", "workload:show", summary).examples("tailtuner workload trace.csv.gz")
    parser.add_argument("file", help="a trace, or a file of prompts")
    add_reading(parser)
    add_json(parser)
