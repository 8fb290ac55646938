"""Serves the simulated engine over HTTP, as vLLM would, for the demo and the tests."""
