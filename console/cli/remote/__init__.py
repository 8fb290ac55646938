"""The command line as the client of a console. Nothing here sets Django up, or opens a database."""
