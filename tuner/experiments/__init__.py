"""Experiments: a scenario file names variants to simulate, and the findings compare them."""
