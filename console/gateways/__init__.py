"""Gateways that follow this console: their settings, their records, and shifts of their traffic."""
