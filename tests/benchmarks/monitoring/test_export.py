import json

import pytest
import yaml

from benchmarks.engines.catalog import VLLM
from benchmarks.errors import BadInput
from benchmarks.monitoring.export import Exposed, Watched, prometheus_rules, rule_file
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


def check_in_prometheus(series, checks, tmp_path, monitor=None, alerts=()):
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks, "alert_rule_test": alerts}
    (tmp_path / "rules.yml").write_text(rule_file([monitor or watched(1)]))
    text = json.dumps({"rule_files": ["rules.yml"], "tests": [case]}, ensure_ascii=False)
    (tmp_path / "test.yml").write_text(text.replace("\u2028", "\\u2028").replace("😀", "\\U0001f600"))
    assert "SUCCESS" in promtool("test", "rules", "test.yml", cwd=tmp_path)


def test_promtool_accepts_the_rules(tmp_path):
    for monitors in ([], [watched(1), watched(2, r'pod=~"a\\.b.*",x!="\""')]):
        (tmp_path / "rules.yml").write_text(rule_file(monitors))
        assert "SUCCESS" in promtool("check", "rules", "--lint-fatal", tmp_path / "rules.yml")


def test_each_target_is_a_prometheus_rule_with_the_same_group_as_in_a_rule_file():
    monitors = [watched(1), watched(22)]
    resources = list(yaml.safe_load_all(prometheus_rules(monitors, ["release=on", "a.b/c_d=1,empty="])))
    assert [each["spec"]["groups"][0] for each in resources] == yaml.safe_load(rule_file(monitors))["groups"]
    assert {name: value for name, value in resources[1].items() if name != "spec"} == {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {
            "name": "tailtuner-target-22",
            "labels": {"app.kubernetes.io/part-of": "tailtuner", "release": "on", "a.b/c_d": "1", "empty": ""},
            "annotations": {"tailtuner/target": NAME},
        },
    }


@pytest.mark.parametrize("label", ["release", "=a", "a=-b", "a=é", "A.com/b=c", "a/b/c=d", f"a={'b' * 64}", "a=b=c"])
def test_a_label_that_kubernetes_would_refuse_is_refused(label):
    with pytest.raises(BadInput, match="not a Kubernetes label"):
        prometheus_rules([], [label])


def test_an_alerts_words_and_link_stay_text(tmp_path):
    link = 'https://console/{{ "x" }}/targets/1/'
    labels = {"severity": "page", "target": NAME, "target_id": "1"}
    expected = {"exp_labels": labels, "exp_annotations": {"summary": f"{NAME} has no metrics", "link": link}}
    alerts = [{"eval_time": "5m", "alertname": "TailtunerNoData", "exp_alerts": [expected]}]
    check_in_prometheus({}, [], tmp_path, watched(1)._replace(link=link), alerts)


@pytest.mark.parametrize("exported", [[1.0, 1.5], [1.0, 1.2, 1.5]], ids=["before", "after"])
def test_a_bound_that_only_some_replicas_or_times_have_makes_no_request_late(tmp_path, exported):
    """Of each replica's 100 a minute, 10 take over 1.2 s, and 2 of those over 1.5 s. One gets a bound at 1.2 s."""
    series = {}
    for pod, values in (("old", "0+{0}x40"), ("restarted", "0+{0}x20 {0}+{0}x19")):
        series[f'e2e_count{{pod="{pod}"}}'] = values.format(100)
        series |= {f'e2e_bucket{{pod="{pod}",le="{le}"}}': values.format(n) for le, n in (("1.5", 98), ("+Inf", 100))}
    series['e2e_bucket{pod="restarted",le="1.2"}'] = "_x21 90+90x19"
    histograms = {"e2e": Exposed("e2e", exported, usual_bounds=[1.0, 1.5])}
    checks = [
        {"expr": f'round(sum(tailtuner:late_share{{window="{window}"}}), 0.001)', "eval_time": at}
        | {"exp_samples": [{"labels": "{}", "value": share}]}
        for at, window, share in (("15m", "5m", 0.02), ("23m", "5m", 0.02), ("35m", "5m", 0.06), ("35m", "1h", 0.02))
    ]
    check_in_prometheus(
        series, checks, tmp_path, Watched(1, NAME, 'pod!=""', parse_slo(["e2e:p99<=1.2s"]), [], histograms)
    )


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


def of_vllm(*slo):
    names = VLLM.metrics
    histograms = {key: Exposed(names.histograms[key][0], [2.0]) for key in ("e2e", "ttft")}
    return Watched(1, NAME, 'job="chat"', parse_slo(slo), [], histograms, {**names.gauges, **names.outcomes})


def vllm_series(*, finished, started, late=0, broken=0, running="3+0x10", **responses):
    """So many a minute."""
    counters = {
        f'http_requests_total{{job="chat",handler="/v1/completions",status="{k[1:]}"}}': n for k, n in responses.items()
    }
    counters['http_requests_total{job="chat",handler="/tokenize",status="2xx"}'] = 500
    counters['http_requests_total{job="chat",instance="proxy",handler="/v1/completions",status="2xx"}'] = 500
    counters['vllm:request_success_total{job="chat",finished_reason="error"}'] = broken
    for name, count in (("e2e_request_latency", finished), ("time_to_first_token", started)):
        counters[f'vllm:{name}_seconds_count{{job="chat"}}'] = count
        counters[f'vllm:{name}_seconds_bucket{{job="chat",le="2.0"}}'] = count - late
    return {name: f"1000+{n}x10" for name, n in counters.items()} | {'vllm:num_requests_running{job="chat"}': running}


@pytest.mark.parametrize(
    ("traffic", "e2e", "ttft"),
    [
        ({"finished": 100, "started": 100, "_2xx": 100, "_4xx": 30}, 0, 0),
        ({"finished": 100, "started": 150, "_2xx": 100, "running": "0+50x10"}, 0, 0),
        ({"finished": 75, "started": 100, "_2xx": 100}, 0.25, 0),
        ({"finished": 75, "started": 75, "_2xx": 100}, 0.25, 0.25),
        ({"finished": 50, "started": 50, "_2xx": 50, "_5xx": 50}, 0.5, 0.5),
        ({"finished": 100, "started": 100, "_2xx": 75, "_5xx": 25, "broken": 25}, 0.25, 0.25),
        ({"finished": 0, "started": 100}, 1, 0),
    ],
)
def test_the_rules_count_lost_requests_and_errors_as_late(tmp_path, traffic, e2e, ttft):
    def late_share(objective, share):
        query = f'round(sum(tailtuner:late_share{{objective="{objective}",window="5m"}}), 0.01)'
        return {"expr": query, "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": share}]}

    checks = [late_share("e2e:p99<=2s", e2e), late_share("ttft:p99<=2s", ttft)]
    check_in_prometheus(vllm_series(**traffic), checks, tmp_path, of_vllm("e2e:p99<=2s", "ttft:p99<=2s"))


@pytest.mark.parametrize(("late", "severities"), [(86, ["page", "ticket"]), (7, [])])
def test_a_p90_objective_can_page(tmp_path, late, severities):
    checks = [firing("10m", "BudgetBurn", **dict.fromkeys(severities))]
    check_in_prometheus(vllm_series(finished=90, started=90, late=late), checks, tmp_path, of_vllm("e2e:p90<=2s"))


def test_no_data_pages_only_once_our_own_restart_is_over(tmp_path):
    """Silent throughout. The console restarts it for 10 minutes, and another target for longer."""
    series = {
        f"tailtuner_target_restarting{{target={json.dumps(NAME, ensure_ascii=False)}}}": "1x10 0x10",
        'tailtuner_target_restarting{target="another"}': "1x21",
    }
    check_in_prometheus(series, [firing("10m", "NoData"), firing("15m", "NoData", page=True)], tmp_path)


@pytest.mark.parametrize("names", [slice(0, 1), slice(1, 2), slice(0, 2)], ids=["new", "old", "both"])
def test_the_rules_weigh_gaps_and_failures_as_the_monitor_does(tmp_path, names):
    """A fifth of the requests are refused, and a tenth of the others' gaps are late."""
    name, *older = VLLM.metrics.histograms["itl"]
    monitor = of_vllm("itl:p99<=100ms", "max_itl:p99<=1s")
    monitor.histograms["itl"] = Exposed(name, [0.1], older)
    series = vllm_series(finished=80, started=80, _2xx=80, _5xx=20)
    for each in [name, *older][names]:
        series |= {f'{each}_count{{job="chat"}}': "0+40000x10", f'{each}_bucket{{job="chat",le="0.1"}}': "0+36000x10"}
    checks = [
        {"expr": f'round(sum(tailtuner:{record}{{window="5m"}}), 0.01)', "eval_time": "10m"}
        | {"exp_samples": [{"labels": "{}", "value": value}]}
        for record, value in (("late_share", 0.28), ("late_requests", 140))
    ]
    check_in_prometheus(series, [*checks, firing("10m", "BudgetBurn", page=True, ticket=True)], tmp_path, monitor)
    assert "# No rule for max_itl:p99<=1s" in rule_file([monitor])
