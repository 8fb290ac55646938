"""A whole fleet as separate processes: PostgreSQL, Redis, web, beat and workers."""

import ast
import re
import signal
from contextlib import contextmanager

import psycopg

from benchmarks.launchers.address import free_port
from tests.support.commands import Tailtuner, answers, wait_for

LEASE_S = 12  # Against the usual 40, so that a test of a takeover need not wait as long.


class Fleet:
    def __init__(self, home, postgres, redis):
        self.postgres, self.redis, self._database_url = postgres, redis, postgres.new_database()
        self.tailtuner, self._port, self.workers = Tailtuner(home), free_port(), {}
        self.tailtuner.env |= {
            "DATABASE_URL": self._database_url,
            "REDIS_URL": redis.url,
            "TAILTUNER_SECRET_KEY": "of this test alone, and long enough for any check " * 2,
            "TAILTUNER_LEASE_S": str(LEASE_S),
        }
        self.url = f"http://127.0.0.1:{self._port}"
        assert self.tailtuner.run("user add admin --role admin --no-password").returncode == 0
        self._beat, self.web = self.tailtuner.start("beat"), None

    def mend(self):
        """Brings back whatever a test took down, with two workers."""
        self.postgres.start()
        self.redis.start()
        self.workers = {pid: each for pid, each in self.workers.items() if each.poll() is None}
        for worker in self.workers.values():
            worker.send_signal(signal.SIGCONT)
        while sum("--queue" not in each.args for each in self.workers.values()) < 2:
            self.add_worker(wait=False)
        self.start_web()
        for pid in self.workers:
            self._wait_for_worker(pid)
        assert self._beat.poll() is None

    def start_web(self):
        if self.web is None or self.web.poll() is not None:
            self.web = self.tailtuner.start(f"web --port {self._port}")
        wait_for(lambda: answers(self.url), 120)

    def add_worker(self, flags="", *, wait=True):
        worker = self.tailtuner.start(f"worker {flags}")
        self.workers[worker.pid] = worker
        if wait:
            self._wait_for_worker(worker.pid)
        return worker

    def close(self):
        for worker in self.workers.values():
            worker.send_signal(signal.SIGCONT)
        self.postgres.start()
        self.redis.start()
        self.tailtuner.end_all()

    def rows(self, query, *values):
        with psycopg.connect(self._database_url, row_factory=psycopg.rows.namedtuple_row) as database:
            return database.execute(query, values or None).fetchall()

    @contextmanager
    def jobs_held_back(self):
        """No worker can take a lease meanwhile."""
        with psycopg.connect(self._database_url) as database:
            database.execute("LOCK TABLE jobs_lease IN EXCLUSIVE MODE")
            yield

    def add_target(self, name, flags):
        self.tailtuner.json(f"target add {name} {flags}")

    def start_jobs(self, target, **options):
        return self.call("start_jobs", target, **options)

    def call(self, function, *arguments, **options):
        """One of fleet_jobs.py, in a process that has this fleet's settings."""
        code = f"from tests.support import fleet_jobs; print(repr(fleet_jobs.{function}(*{arguments}, **{options})))"
        result = self.tailtuner.run("shell -v0 -c", code)
        assert result.returncode == 0, result.stderr
        return ast.literal_eval(result.stdout)

    def worker_of(self, job):
        return self.workers[int(re.search(r" (\d+)", job.worker)[1])]

    def _wait_for_worker(self, pid):
        wait_for(lambda: self.rows("SELECT 1 FROM jobs_worker WHERE name LIKE %s", f"% {pid} %"), 120)
