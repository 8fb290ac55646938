"""Traces, prompts and runs, read from files however they were saved, and records written to them."""
