"""Remembers and shows: the Django project, split by subject."""
