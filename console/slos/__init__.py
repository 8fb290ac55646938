"""Stored SLOs."""
