"""A server that emits tokens on a fixed schedule, however many streams are open, and reports what it really did.

Usage: timed_server.py PORT FIRST_TOKEN_MS GAP_MS [CERTIFICATE_AND_KEY.pem]
"""

import asyncio
import json
import resource
import ssl
import sys
from array import array
from collections import deque
from functools import cache
from time import monotonic

import httptools
import numpy as np
import uvloop

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def framed(value):
    data = b"data: %s\n\n" % (value if isinstance(value, bytes) else json.dumps(value).encode())
    return b"%x\r\n%s\r\n" % (len(data), data)


def chat_chunk(choices, **more):
    identity = {"id": "chatcmpl-0f1e2d3c4b5a6978", "object": "chat.completion.chunk", "created": 1, "model": "timed"}
    return framed(identity | {"choices": choices} | more)


def word(finish_reason):
    return chat_chunk([{"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": finish_reason}])


WORD = word(None)


@cache
def ending(tokens):
    usage = {"prompt_tokens": 64, "completion_tokens": tokens, "total_tokens": 64 + tokens}
    return word("length") + chat_chunk([], usage=usage) + framed(b"[DONE]") + b"0\r\n\r\n"


class Schedule:
    """Every wait of one kind is equally long, so each queue stays sorted by itself."""

    def __init__(self, first_s, gap_s):
        self.first_s, self.gap_s = first_s, gap_s
        self.starting, self.continuing, self.log = deque(), deque(), array("d")

    async def run(self):
        while True:
            await asyncio.sleep(0.001)
            now = monotonic()
            for waiting in (self.starting, self.continuing):
                while waiting and waiting[0].due_at <= now:
                    waiting.popleft().emit()

    def truth(self):
        arrived, first, last = np.array(self.log).reshape(-1, 3).T
        if not len(arrived):
            return {}
        early, late = np.percentile(arrived, [5, 95])  # Leaves out a client's trial requests.
        return {
            "requests": len(arrived),
            "rate_rps": 0.9 * len(arrived) / max(late - early, 1e-9),
            "p99_ttft_ms": np.percentile(first - arrived, 99) * 1000,
            "first_request_at": arrived.min(),
            "last_token_at": last.max(),
        }


class Client(asyncio.Protocol):
    def __init__(self, schedule):
        self.schedule, self.parser, self.body = schedule, httptools.HttpRequestParser(self), b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_url(self, url):
        self.url = url

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        body, self.body = self.body, b""
        if self.url.endswith(b"completions"):
            self.arrived_at, request = monotonic(), json.loads(body)
            self.tokens = self.left = request.get("max_completion_tokens") or request.get("max_tokens") or 1
            self.due_at = self.arrived_at + self.schedule.first_s
            self.schedule.starting.append(self)
            self.transport.write(HEAD)
            return
        routes = {b"/truth": self.schedule.truth, b"/health": dict, b"/v1/models": lambda: {"data": [{"id": "timed"}]}}
        status, reply = (200, json.dumps(routes[self.url]()).encode()) if self.url in routes else (404, b"{}")
        self.transport.write(b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(reply), reply))

    def emit(self):
        if self.transport.is_closing():
            return
        if self.left == self.tokens:
            self.first_at = monotonic()
        self.left -= 1
        if self.left:
            self.transport.write(WORD)
            self.due_at += self.schedule.gap_s
            self.schedule.continuing.append(self)
        else:
            self.transport.write(ending(self.tokens))
            self.schedule.log.extend((self.arrived_at, self.first_at, monotonic()))


async def main(port, first_ms, gap_ms, pem=None):
    tls = None
    if pem:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(pem)
    schedule = Schedule(float(first_ms) / 1000, float(gap_ms) / 1000)
    loop = asyncio.get_running_loop()
    await loop.create_server(lambda: Client(schedule), "127.0.0.1", int(port), ssl=tls, backlog=4096)
    print("ready", flush=True)
    await schedule.run()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(65_536, resource.getrlimit(resource.RLIMIT_NOFILE)[1]),) * 2)
    uvloop.run(main(*sys.argv[1:]))
