"""Watches the real traffic of targets."""
