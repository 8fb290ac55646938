"""Backups that move between databases and releases."""
