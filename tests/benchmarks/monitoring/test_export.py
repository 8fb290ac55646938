import json

from benchmarks.monitoring.export import Exposed, Watched, rule_file
from benchmarks.monitoring.rules import parse_rules
from benchmarks.slo import parse_slo
from tests.support.prometheus import promtool

NAME = 'chat "{{ .x }}": é 😀 \u2028 #1'
HISTOGRAMS = {"e2e": Exposed("vllm:e2e_seconds", [0.5, 2.0, 5.0])}


def watched(number, selector='job="chat"'):
    rules = parse_rules(["p95>1.2s over 5m for 2m ticket"])
    return Watched(number, NAME, selector, parse_slo(["e2e:p99<=2s", "e2e_per_token:p99<=1s"]), rules, HISTOGRAMS)


def firing(at, name, **expected):
    query = f'count by (severity, target) (ALERTS{{alertname="Tailtuner{name}",alertstate="firing"}})'
    labels = (
        {"labels": f"{{severity={json.dumps(each)},target={json.dumps(NAME, ensure_ascii=False)}}}"}
        for each in expected
    )
    return {"expr": query, "eval_time": at, "exp_samples": [each | {"value": 1} for each in labels]}


def check_in_prometheus(series, checks, tmp_path):
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "rules.yml").write_text(rule_file([watched(1)]))
    text = json.dumps({"rule_files": ["rules.yml"], "tests": [case]}, ensure_ascii=False)
    (tmp_path / "test.yml").write_text(text.replace("\u2028", "\\u2028").replace("😀", "\\U0001f600"))
    assert "SUCCESS" in promtool("test", "rules", "test.yml", cwd=tmp_path)


def test_promtool_accepts_the_rules(tmp_path):
    for monitors in ([], [watched(1), watched(2, r'pod=~"a\\.b.*",x!="\""')]):
        (tmp_path / "rules.yml").write_text(rule_file(monitors))
        assert "SUCCESS" in promtool("check", "rules", "--lint-fatal", tmp_path / "rules.yml")


def test_prometheus_fires_and_resolves_them_when_it_should(tmp_path):
    """An hour of good traffic, 20 minutes in which every request is late, 40 good ones, and then silence."""
    series = {
        'vllm:e2e_seconds_count{job="chat"}': "0+100x120",
        'vllm:e2e_seconds_bucket{job="chat",le="2.0"}': "0+100x60 6000+0x19 6100+100x39",
    }

    checks = [
        firing("59m", "BudgetBurn"),
        firing("61m", "Latency"),
        firing("64m", "Latency", ticket=True),
        firing("63m", "BudgetBurn", ticket=True),
        firing("70m", "BudgetBurn", ticket=True, page=True),
        firing("90m", "Latency"),
        firing("115m", "BudgetBurn", ticket=True),
        firing("120m", "NoData"),
        firing("130m", "NoData", page=True),
    ]
    check_in_prometheus(series, checks, tmp_path)


def test_no_data_pages_only_once_our_own_restart_is_over(tmp_path):
    """Silent throughout. The console restarts it for 10 minutes, and another target for longer."""
    series = {
        f"tailtuner_target_restarting{{target={json.dumps(NAME, ensure_ascii=False)}}}": "1x10 0x10",
        'tailtuner_target_restarting{target="another"}': "1x21",
    }
    check_in_prometheus(series, [firing("10m", "NoData"), firing("15m", "NoData", page=True)], tmp_path)
