"""AI factsheets."""
