"""A loopback server whose every byte and pause a test decides."""

import asyncio
import contextlib
import json
import threading
import time
from dataclasses import dataclass

SSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
HANG_UP = object()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(value):
    return b"data: %s\n\n" % (value if isinstance(value, bytes) else json.dumps(value).encode())


def token(text=" a", finish=None, **more):
    return event({"choices": [{"delta": {"content": text}, "finish_reason": finish}], **more})


def usage(completion_tokens, prompt_tokens=8):
    return event({"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}})


DONE = event(b"[DONE]")


def whole_reply(status, value):
    body = json.dumps(value).encode()
    return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(body), body)


def steady(ttft_s=0.01, gap_s=0.0):
    def script(request):
        count = request.body.get("max_tokens") or request.body["max_completion_tokens"]
        steps = [SSE_HEAD, ttft_s, *[step for _ in range(count - 1) for step in (chunk(token()), gap_s)]]
        return [*steps, chunk(token(finish="length") + usage(count, len(request.prompt.split())) + DONE) + END]

    return script


@dataclass
class Request:
    number: int
    headers: dict
    body: dict
    at: float
    target: str  # Its path and query.

    @property
    def prompt(self):
        return self.body.get("prompt") or self.body["messages"][-1]["content"]


class ScriptedServer:
    """`script(request)` gives the steps of a reply: bytes to send, seconds to wait, or HANG_UP."""

    def __init__(self, script=None, *, tls=None, routes=None):
        self.script, self.requests = script or steady(), []
        self.targets = []  # Of every request, to whatever route.
        self.routes = {"/v1/models": {"data": [{"id": "scripted"}]}} | (routes or {})
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls, backlog=1024)
        )
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        async def end():
            self._server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError, asyncio.CancelledError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                for step in self._steps(first.split()[1], headers, body):
                    if step is HANG_UP:
                        return
                    if isinstance(step, bytes):
                        writer.write(step)
                    elif step:
                        await asyncio.sleep(step)

    def _steps(self, target, headers, body):
        self.targets.append(target)
        path = target.partition("?")[0]
        if path in self.routes:
            route = self.routes[path]
            return route() if callable(route) else [whole_reply(200, route)]
        if not path.endswith("completions"):
            return [whole_reply(404, {"error": "no such route"})]
        self.requests.append(Request(len(self.requests), headers, json.loads(body), time.monotonic(), target))
        return self.script(self.requests[-1])
