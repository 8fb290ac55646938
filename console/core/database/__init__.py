"""Makes SQLite and PostgreSQL store the same values, and keeps the processes that share one in step."""
