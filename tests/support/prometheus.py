"""A real Prometheus on a loopback port, and promtool."""

import json
import shutil
import signal
import subprocess

import httpx
import pytest

from tests.support.stack import _Server


def _program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; Debian's package is prometheus")


def promtool(*arguments, stdin=None, cwd=None):
    command = [_program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
        reply = httpx.get(f"{self.url}/api/v1/query", params={"query": text}, trust_env=False, timeout=30).json()
        return [(each["metric"], float(each["value"][1])) for each in reply["data"]["result"]]

    def _command(self):
        listening = f"--web.listen-address=127.0.0.1:{self.port}"
        return [self._program, "--config.file=prometheus.yml", "--storage.tsdb.path=data", listening]

    def _answers(self):
        try:
            return httpx.get(f"{self.url}/-/ready", trust_env=False).status_code == 200
        except httpx.HTTPError:
            return False
