"""Gateways for tests: on a thread, where its insides can be seen, or as the real command."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import uvloop

from gateway.clients import Client
from gateway.exporters import Outbox
from gateway.proxy import Proxy
from gateway.settings import Settings, UpstreamSettings
from tests.support.commands import wait_for

CHAT = "/v1/chat/completions"


def chat(max_tokens=3, **more):
    return {
        "model": "m",
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": max_tokens,
        "stream": True,
    } | more


def settings_of(*upstreams, **fields):
    """An upstream is a server, or its settings."""
    given = (each if isinstance(each, UpstreamSettings) else UpstreamSettings(url=each.url) for each in upstreams)
    return Settings(upstreams=tuple(given), **fields).checked()


class ThreadedGateway:
    def __init__(self, settings):
        self._loop, self._outbox, self._records, self.errors = uvloop.new_event_loop(), Outbox("test"), [], []
        self._loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.proxy = self.call(lambda: Proxy(settings))
        self.proxy.records.append(self._outbox)
        self._server = self._run(self._loop.create_server(lambda: Client(self.proxy), "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30, verify=False)

    def call(self, work):
        async def run():
            return work()

        return self._run(run())

    def apply(self, settings):
        self.call(lambda: self.proxy.apply(settings))

    def let_pass(self, seconds):
        self.call(lambda: self.proxy.tidy(time.monotonic() + seconds))

    def post(self, body=None, path=CHAT, **options):
        return self.http.post(path, json=body or chat(), **options)

    def stream(self, body=None, **options):
        return self.http.stream("POST", CHAT, json=body or chat(), **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def raw(self, data):
        """All that comes back until the gateway closes the connection."""
        with self.connect() as connection:
            connection.sendall(data)
            return b"".join(iter(lambda: connection.recv(65_536), b""))

    def records(self, count):
        wait_for(lambda: self._records.extend(self._outbox.take()) or len(self._records) >= count)
        return self._records

    def close(self):
        self.http.close()
        self.call(lambda: [self._server.close(), *(client.abort() for client in list(self.proxy.clients))])
        wait_for(lambda: not self.proxy.clients)
        left = self.call(lambda: (self.proxy.held_bytes, sum(self.proxy.busy().values())))
        self.let_pass(10**6)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        assert (self.errors, left) == ([], (0, 0))

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)


@contextlib.contextmanager
def gateway_command(*arguments, env=None, prefix=()):
    """The process, with its `url`."""
    command = [*prefix, Path(sys.executable).with_name("tailtuner"), "gateway", "--port", "0", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | (env or {}), **pipes) as process:
        try:
            line = process.stderr.readline()
            assert "Listening" in line, line + process.stderr.read()
            process.url = re.search(r"http\S+", line)[0]
            yield process
        finally:
            process.kill()
