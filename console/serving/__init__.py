"""Servers that outlive the console, the settings that they have had, and bringing them back to those in force."""
