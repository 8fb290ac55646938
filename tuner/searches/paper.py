"""The settings of the SLO-Tuner paper (arXiv 2603.11340)."""

from benchmarks.engines.knobs import Knobs
from tuner.space import Dimension

PAPER_SPACE = (
    Dimension(name="concurrency", low=2, high=16),
    Dimension(name="max_num_seqs", low=4, high=16),
    Dimension(name="spec_width", low=0, high=16),
)
PAPER_START: Knobs = {"concurrency": 8, "max_num_seqs": 8, "spec_width": 8}
PAPER_STEPS = {"concurrency": 2, "max_num_seqs": 3, "spec_width": 4}
PAPER_WARMUP_S = 10.0
