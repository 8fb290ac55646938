"""The command line. Its commands call the same services as the pages."""
