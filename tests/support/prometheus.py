"""A real Prometheus on a loopback port, and promtool."""

import json
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from tests.support.stack import _Server

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/tailtuner.json").read_text())


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; Debian's package is prometheus")


def promtool(*arguments, stdin=None, cwd=None):
    command = [_program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _filled(text, variables):
    return re.sub(r"\$\{(\w+):raw\}|\$([a-z]+)", lambda name: variables[name[1] or name[2]], text)


class Prometheus(_Server):
    crash_signal = signal.SIGKILL

    def __init__(self, jobs, rules="groups: []"):
        """`jobs` has each one's URLs, and perhaps more of its settings."""
        self._program = _program("prometheus")
        super().__init__("prometheus")
        self.url = f"http://127.0.0.1:{self.port}"
        scrapes = [
            {"job_name": name, "static_configs": [{"targets": [url.removeprefix("http://") for url in urls]}], **more}
            for name, (urls, more) in jobs.items()
        ]
        timing = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config = {"global": timing, "scrape_configs": scrapes, "rule_files": ["rules.yml"]}
        (self.folder / "prometheus.yml").write_text(json.dumps(config))
        (self.folder / "rules.yml").write_text(rules)

    def query(self, text):
        return [(each["metric"], float(each["value"][1])) for each in self._ask("query", query=text)]

    def choices(self):
        """Of each of the dashboard's variables, with a choice made for those before it."""
        found = {}
        for each in (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"):
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", each["query"]).groups()
            chosen = _filled(series, {name: min(values) for name, values in found.items()})
            found[each["name"]] = {labels[label] for labels, _ in self.query(chosen)}
        return found

    def dashboard(self, job, target):
        """For each panel that has data, the present value of each series, under its legend. Grafana would ask this."""
        shown = {}
        for panel in DASHBOARD["panels"]:
            mappings = [each["options"] for each in panel["fieldConfig"]["defaults"].get("mappings", [])]
            words = {float(value): each["text"] for options in mappings for value, each in options.items()}
            for query in panel["targets"]:
                text = _filled(query["expr"], {"job": job, "target": target})
                for labels, value in self.query(text) if query["instant"] else self._latest_in_range(text):
                    legend = re.sub(
                        r"{{(\w+)}}", lambda name, known=labels: known.get(name[1], ""), query["legendFormat"]
                    )
                    series, name = shown.setdefault(panel["title"], {}), legend or " ".join(labels.values())
                    assert name not in series, f"{panel['title']} has two series called {name}"
                    series[name] = words.get(value, value)
        return shown

    def _latest_in_range(self, text):
        end_s = int(time.time()) + 1
        found = self._ask("query_range", query=text, start=end_s - 60, end=end_s, step=1)
        lasts = ((each["metric"], *each["values"][-1]) for each in found)
        return [(labels, float(value)) for labels, at_s, value in lasts if at_s == end_s]

    def _ask(self, route, **parameters):
        url = f"{self.url}/api/v1/{route}"  # Plain HTTP, and to load certificates takes longer than the query.
        reply = httpx.get(url, params=parameters, trust_env=False, verify=False, timeout=30)
        assert reply.is_success, reply.text
        return reply.json()["data"]["result"]

    def _command(self):
        listening = f"--web.listen-address=127.0.0.1:{self.port}"
        return [self._program, "--config.file=prometheus.yml", "--storage.tsdb.path=data", listening]

    def _answers(self):
        try:
            return httpx.get(f"{self.url}/-/ready", trust_env=False).status_code == 200
        except httpx.HTTPError:
            return False
