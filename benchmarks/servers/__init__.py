"""Control traffic to a server: what it is, and what state it is in."""
