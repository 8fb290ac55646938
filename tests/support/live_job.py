"""A web server and a stand-in for a job's worker, each in a process of its own, on any database."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from websockets.sync.client import connect

from benchmarks.launchers.address import free_port
from tests.support.commands import answers, wait_for

_ROOT = Path(__file__).parents[2]


class LiveJob:
    def __init__(self, url, web, writer):
        self.url, self.web, self._writer = url, web, writer
        told = json.loads(writer.stdout.readline())
        self.number, self.headers = told["number"], {"cookie": told["cookie"]}

    def emit(self, kind="tick", count=1):
        """Returns the last one's sequence number, once it is committed."""
        print(kind, count, file=self._writer.stdin, flush=True)
        return int(self._writer.stdout.readline())

    def viewer(self, after=0):
        address = f"ws{self.url[4:]}/ws/jobs/study-{self.number}/?after={after}"
        return connect(address, additional_headers=self.headers, origin=self.url, proxy=None, open_timeout=60)


@contextlib.contextmanager
def live_job(env):
    """Its events go to the latest study, or to a bare one if there is none."""
    port, options = free_port(), {"env": os.environ | env, "cwd": _ROOT, "text": True}
    serve = ["uvicorn", "console.asgi:application", "--port", str(port), "--lifespan", "off", "--log-level", "error"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-m", __name__], **pipes, **options) as writer,
        subprocess.Popen([sys.executable, "-m", *serve], **options) as web,
    ):
        try:
            job = LiveJob(f"http://127.0.0.1:{port}", web, writer)
            wait_for(lambda: answers(job.url), timeout_s=60)
            yield job
        finally:
            writer.kill()
            web.kill()


def _write_events():
    from console import bootstrap

    bootstrap.ready(with_scheduler=False)
    from django.conf import settings
    from django.contrib.auth.models import User
    from django.db import connection, transaction
    from django.test import Client

    from console.jobs.events import add_event, last_sequence
    from console.studies.models import Study

    study = Study.objects.first() or Study.objects.create(target_snapshot={}, workload_snapshot={}, plan_snapshot={})
    client, name = Client(), settings.SESSION_COOKIE_NAME
    client.force_login(User.objects.filter(is_superuser=True).first() or User.objects.create_superuser("watcher"))
    print(json.dumps({"number": study.pk, "cookie": f"{name}={client.cookies[name].value}"}), flush=True)
    point = {"in_flight": 8, "goodput_rps": 12.5} | dict.fromkeys(("ttft", "tpot", "e2e"), (510.25, 820.5, 990.75))
    for kind, count in map(str.split, sys.stdin):
        connection.close()  # The database may have been restarted.
        created_at = time.monotonic()
        with transaction.atomic():
            for _ in range(int(count)):
                add_event(study.stream, kind, point | {"created_at": created_at})
        print(last_sequence(study.stream), flush=True)


if __name__ == "__main__":
    _write_events()
