"""Intervals and verdicts that hold when latencies are correlated."""
