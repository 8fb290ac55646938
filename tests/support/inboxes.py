"""Where alerts arrive in tests: a webhook, a mail server and Debian's Alertmanager, each on loopback."""

import json
import shutil
import signal
import threading
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from benchmarks.launchers.address import free_port
from tests.support.stack import MissingProgram, _Server


class Webhook:
    """It answers with `answers` in turn, each a status and headers, and then with 200."""

    def __init__(self):
        self.accepted, self.paths, self.answers = [], [], []
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                status, headers = hook.answers.pop(0) if hook.answers else (200, {})
                hook.paths.append(self.path)
                hook.accepted += [body] * (status == 200)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook/s3cret-path"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def heard(self):
        """The kind and the status of each message in Alertmanager's format."""
        return [(each["commonLabels"]["alertname"], each["status"]) for each in self.accepted]


class MailServer:
    """It knows the user `sre` with the password `p@ss`, and no mailbox named `nobody`."""

    def __init__(self, **options):
        self.messages, self.port = [], free_port()
        self._controller = Controller(
            self, hostname="127.0.0.1", port=self.port, authenticator=self._check, ready_timeout=30, **options
        )

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *_):
        self._controller.stop()

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody@"):
            return "550 No such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.messages.append((envelope.rcpt_tos, message_from_bytes(envelope.content, policy=policy.default)))
        return "250 OK"

    def _check(self, server, session, envelope, mechanism, given):
        return AuthResult(success=(given.login, given.password) == (b"sre", b"p@ss"), handled=False)


class Alertmanager(_Server):
    """It passes every alert on to a webhook at once."""

    crash_signal = signal.SIGKILL

    def __init__(self, webhook_url):
        self._program = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
        if not self._program:
            raise MissingProgram("Alertmanager is not installed (apt-get install prometheus-alertmanager)")
        super().__init__("alertmanager")
        self.url = f"http://127.0.0.1:{self.port}"
        config = {
            "route": {"receiver": "hook", "group_by": ["alertname"], "group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "hook", "webhook_configs": [{"url": webhook_url}]}],
        }
        (self.folder / "config.yml").write_text(json.dumps(config))

    def firing(self):
        return httpx.get(f"{self.url}/api/v2/alerts", trust_env=False).json()

    def _command(self):
        flags = ["--config.file=config.yml", "--storage.path=data", "--cluster.listen-address="]
        return [self._program, *flags, f"--web.listen-address=127.0.0.1:{self.port}"]

    def _answers(self):
        try:
            return httpx.get(f"{self.url}/-/ready", trust_env=False).is_success
        except httpx.HTTPError:
            return False
