"""A server that emits tokens on a schedule, however many streams are open, and reports what it really did.

It works on bare sockets, because it has to be faster than the clients that it judges.
"""

import argparse
import contextlib
import gc
import json
import math
import resource
import select
import socket
import ssl
import struct
from array import array
from collections import deque
from functools import cache
from itertools import cycle
from random import Random
from time import monotonic, sleep, time

import httptools
import numpy as np

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
WORDS = (" word", ",", " the", " measurement", ".", "\n", " of", ' "', " is")  # One token each.
SO_TIMESTAMPNS = 35
TICK_S = 0.0005
TOKENS_PER_TURN = 32  # Then it looks for new requests.
STALL_SHARE, STALLS_S, JITTER = 0.03, (0.03, 0.15), 0.25


def framed(value):
    data = b"data: %s\n\n" % (value if isinstance(value, bytes) else json.dumps(value, separators=",:").encode())
    return b"%x\r\n%s\r\n" % (len(data), data)


def chat_chunk(choices, **more):
    identity = {"id": "chatcmpl-0f1e2d3c4b5a6978", "object": "chat.completion.chunk", "created": 1, "model": "timed"}
    return framed(identity | {"choices": choices} | more)


@cache
def stream_of(tokens, running_usage, is_chat=True):
    """What to write for each token, the last first."""
    writes = []
    for count, word in zip(range(1, tokens + 1), cycle(WORDS)):
        usage = {"prompt_tokens": 64, "total_tokens": 64 + count, "completion_tokens": count}
        choice = {"index": 0, **({"delta": {"content": word}} if is_chat else {"text": word}), "logprobs": None}
        choice["finish_reason"] = "length" if count == tokens else None
        writes.append(chat_chunk([choice], **({"usage": usage} if running_usage else {})))
    writes[-1] += chat_chunk([], usage=usage) + framed(b"[DONE]") + b"0\r\n\r\n"
    return writes[::-1]


class Server:
    def __init__(self, options):
        self.options, self.random, self.tls = options, Random(0), None
        if options.pem:
            self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            self.tls.load_cert_chain(options.pem)
        self.listener = socket.create_server(("127.0.0.1", options.port), backlog=4096)
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.listener.setblocking(False)
        self.poller, self.handlers = select.epoll(), {}
        self.watch(self.listener, self.accept)
        self.starting, self.continuing = deque(), deque()  # Waits of one kind are equally long, so these stay sorted.
        self.step_ends_at = 0.0
        self.replies, self.tokens_at, self.gaps_s = array("d"), array("d"), array("d")

    def watch(self, connection, handler):
        self.handlers[connection.fileno()] = handler
        self.poller.register(connection, select.EPOLLIN)

    def accept(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                Client(self, self.listener.accept()[0])

    def run(self):
        while True:
            is_idle = not (self.starting or self.continuing)
            for descriptor, _ in self.poller.poll(-1 if is_idle else 0, 64):
                self.handlers[descriptor]()
            now = monotonic()
            if not (self.emit(self.starting, now) | self.emit(self.continuing, now) or is_idle):
                sleep(TICK_S)

    def emit(self, waiting, now):
        """Whether more may be due."""
        gap_s, steps = self.options.gap_ms / 1000, self.options.steps
        for _ in range(TOKENS_PER_TURN):
            if not waiting or waiting[0].due_at > now:
                return False
            client = waiting.popleft()
            client.left -= 1
            at = monotonic()
            try:
                client.send(client.writes[client.left])
            except OSError:
                continue  # It has left.
            self.tokens_at.append(at)
            if waiting is self.starting:
                client.first_at = at
            else:
                self.gaps_s.append(at - client.last_at)
            client.last_at = at
            if client.left:
                client.due_at = self.next_step(client.due_at, gap_s) if steps else client.due_at + gap_s
                self.continuing.append(client)
            else:
                self.replies.extend((client.arrived_at, client.read_at, client.first_at, at))
        return True

    def next_step(self, after, gap_s):
        """As in an engine, every stream gets a token when a step ends. Steps vary, and a few stall."""
        if self.step_ends_at <= after:
            stall_s = self.random.uniform(*STALLS_S) if self.random.random() < STALL_SHARE else 0
            self.step_ends_at = after + gap_s * self.random.uniform(1 - JITTER, 1 + JITTER) + stall_s
        return self.step_ends_at

    def truth(self):
        arrived, read, first, last = np.array(self.replies).reshape(-1, 4).T
        if not len(arrived):
            return {}
        early, late = np.percentile(arrived, [5, 95])  # Leaves out a client's trial requests.
        busiest = np.linspace(early, last.max(), 4)[1:3]  # The middle third.
        return {
            "requests": len(arrived),
            "rate_rps": 0.9 * len(arrived) / max(late - early, 1e-9),
            "tokens_per_s": np.diff(np.searchsorted(self.tokens_at, busiest))[0] / max(np.ptp(busiest), 1e-9),
            "p99_ttft_ms": np.percentile(first - read, 99) * 1000,
            "p99_unread_ms": np.percentile(read - arrived, 99) * 1000,
            "p99_itl_ms": np.percentile(self.gaps_s or math.nan, 99) * 1000,
            "first_request_at": arrived.min(),
            "last_token_at": last.max(),
        }


class Client:
    def __init__(self, server, connection):
        self.server, self.parser, self.body = server, httptools.HttpRequestParser(self), b""
        self.socket, self.tls = connection, None
        self.send = self.socket.sendall  # It blocks only if a client leaves megabytes unread.
        if server.tls:
            self.tls_in, self.tls_out = ssl.MemoryBIO(), ssl.MemoryBIO()
            self.tls = server.tls.wrap_bio(self.tls_in, self.tls_out, server_side=True)
            self.send = self.send_secretly
        server.watch(self.socket, self.read)

    def send_secretly(self, data):
        self.tls.write(data)
        self.socket.sendall(self.tls_out.read())

    def read(self):
        with contextlib.suppress(OSError):
            data, ancillary, _, _ = self.socket.recvmsg(65_536, 64)
            self.arrived_at = self.read_at = monotonic()
            for _, _, stamp in ancillary:  # The kernel's time shows how long a request waited for us.
                seconds, nanoseconds = struct.unpack("ll", stamp)
                self.arrived_at -= time() - seconds - nanoseconds / 1e9
            if data:
                return self.parser.feed_data(self.decrypted(data) if self.tls else data)
        self.socket.close()

    def decrypted(self, data):
        self.tls_in.write(data)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError):
            while piece := self.tls.read(65_536):
                plain += piece
        self.socket.sendall(self.tls_out.read())
        return plain

    def on_url(self, url):
        self.url = url

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        server, body, self.body = self.server, self.body, b""
        if self.url.endswith(b"completions"):
            request = json.loads(body)
            self.left = request.get("max_completion_tokens") or request.get("max_tokens") or 1
            self.writes = stream_of(self.left, server.options.running_usage, b"chat" in self.url)
            self.due_at = self.read_at + server.options.first_ms / 1000
            server.starting.append(self)
            return self.send(HEAD)
        routes = {b"/truth": server.truth, b"/health": dict, b"/v1/models": lambda: {"data": [{"id": "timed"}]}}
        status, reply = (200, json.dumps(routes[self.url]()).encode()) if self.url in routes else (404, b"{}")
        self.send(b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(reply), reply))


def main():
    arguments = argparse.ArgumentParser()
    arguments.add_argument("port", type=int)
    arguments.add_argument("first_ms", type=float)
    arguments.add_argument("gap_ms", type=float)
    arguments.add_argument("--pem", help="a certificate and its key, for HTTPS")
    arguments.add_argument("--steps", action="store_true", help="uneven steps that all streams share")
    arguments.add_argument("--running-usage", action="store_true", help="usage in every chunk, as vLLM sends it")
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(65_536, resource.getrlimit(resource.RLIMIT_NOFILE)[1]),) * 2)
    server = Server(arguments.parse_args())
    gc.freeze()
    print("ready", flush=True)
    server.run()


if __name__ == "__main__":
    main()
