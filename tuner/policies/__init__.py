"""Traffic policies. None has I/O or a clock, so the simulator and a live proxy can run the same objects."""
