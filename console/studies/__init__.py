"""Studies: each is a search, whose trials are runs."""
