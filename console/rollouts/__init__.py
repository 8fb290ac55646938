"""Changing a target's settings under guard."""
