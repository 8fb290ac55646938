"""Enforces the tuner's traffic policies on live requests. No Django."""
