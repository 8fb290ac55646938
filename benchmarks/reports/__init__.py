"""Figures computed from records, whether measured, imported or simulated."""
