"""A twin: a simulated engine that is fitted to measured runs."""
