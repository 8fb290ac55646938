"""Stored workloads."""
