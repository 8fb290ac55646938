"""As much of vLLM as a launcher sees. It starts ten times as fast as the emulator, and has that one's faults."""

import argparse
import json
import os
import shlex
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CRASHES, IS_KILLED, HANGS = 13, 14, 15
STUB_SERVER = shlex.join([sys.executable, __file__, "serve", "demo"])


class _Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        options = self.server.options
        is_let_in = not options.api_key or self.headers["authorization"] == f"Bearer {options.api_key}"
        self.send_response(200 if is_let_in else 401)
        self.end_headers()
        settings = {"vllm_config": {"scheduler_config": {"max_num_seqs": options.max_num_seqs}}}
        if self.path == "/plugins":
            from importlib.metadata import entry_points

            settings = {each.name: each.load().__doc__ for each in entry_points(group="vllm.general_plugins")}
            settings = {"plugins": settings, "env": dict(os.environ)}
        self.wfile.write(json.dumps(settings if is_let_in else {}).encode())

    def log_message(self, *_):
        pass


def _main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    parser.add_argument("--max-num-seqs", type=int, default=256)
    options, _ = parser.parse_known_args()
    if options.max_num_seqs == CRASHES:
        sys.exit(f"ValueError: no room. I was given {sys.argv} and {options.api_key}")
    if options.max_num_seqs == IS_KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if options.max_num_seqs == HANGS:
        print("loading", flush=True)
        time.sleep(120)
    with ThreadingHTTPServer((options.host, options.port), _Routes) as server:
        server.options = options
        print(f"Serving on http://{options.host}:{options.port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    _main()
