"""Embeddings servers: one whose vectors a test chooses, and a real model."""

import contextlib
import json
import math
import subprocess
from pathlib import Path

from tests.support.real_vllm import vllm_program
from tests.support.scripted_server import ScriptedServer, whole_reply

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(ScriptedServer):
    """Each text has an angle, so two texts' similarity is the cosine of their difference."""

    def __init__(self, angles, *, steps=None):
        self.angles, self.steps, self.asked = angles, steps, []
        super().__init__()

    def _steps(self, target, headers, body):
        self.asked.append((target, headers, asked := json.loads(body)))
        angle = self.angles.get(asked["input"], 3.0)
        return self.steps or [whole_reply(200, {"data": [{"embedding": [2 * math.cos(angle), 2 * math.sin(angle)]}]})]


@contextlib.contextmanager
def real_embedder():
    """The URL of all-MiniLM-L6-v2, run by the Python of the test vLLM, which has PyTorch."""
    command = [Path(vllm_program()).with_name("python"), "-I", Path(__file__).with_name("minilm_server.py"), MODEL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()
