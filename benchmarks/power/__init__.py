"""Reads what a server's GPUs draw."""
