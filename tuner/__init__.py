"""Decides: knob spaces, searches and the simulated engine. No I/O and no clock."""
