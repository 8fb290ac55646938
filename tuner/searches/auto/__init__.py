"""The `auto` strategy: restarts go to engine knobs, and short probes inside each find the load's knee."""
