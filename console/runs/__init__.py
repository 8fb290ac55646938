"""Runs: each measures one setting."""
