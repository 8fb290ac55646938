"""The emulator, except that it hangs or dies under load when max_num_seqs is the fault's number.

Usage: faulty_engine.py (hang|die) NUMBER serve ...
"""

import os
import sys

from emulator.live_engine import LiveEngine, Output
from emulator.main import main

fault, number = sys.argv.pop(1), sys.argv.pop(1)
submit, submitted = LiveEngine.submit, []


def submit_until_the_fault(engine, sequence):
    submitted.append(sequence)
    if len(submitted) < 10:
        return submit(engine, sequence)
    print(f"RuntimeError: made to {fault}", flush=True)
    if fault == "die":
        os._exit(9)
    sequence.owner = Output()
    return sequence.owner


if sys.argv[sys.argv.index("--max-num-seqs") + 1] == number:
    LiveEngine.submit = submit_until_the_fault
main()
