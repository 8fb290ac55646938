"""The emulator, except that some values of --max-num-seqs go wrong as a real engine's would."""

import os
import shlex
import signal
import sys
import time
from pathlib import Path

CRASHES, IS_KILLED, HANGS = 13, 14, 15
FAULTY_EMULATOR = shlex.join([sys.executable, __file__, "serve", "demo"])


def _main():
    arguments = sys.argv[1:]
    value = int(arguments[arguments.index("--max-num-seqs") + 1]) if "--max-num-seqs" in arguments else None
    if value == CRASHES:
        sys.exit(f"ValueError: no room. I was given {arguments} and {os.environ.get('VLLM_API_KEY')}")
    if value == IS_KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if value == HANGS:
        print("loading", flush=True)
        time.sleep(120)
    program = Path(sys.executable).with_name("tailtuner-emulator")
    os.execv(program, [program, *arguments])


if __name__ == "__main__":
    _main()
