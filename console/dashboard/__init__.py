"""The home page, which draws on every other app."""
