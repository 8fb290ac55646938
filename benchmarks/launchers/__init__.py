"""Ways to start and stop a server."""
