"""A simulated engine with continuous batching."""
