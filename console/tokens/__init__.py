"""Tokens, with which scripts sign in to the API."""
