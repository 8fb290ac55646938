"""What every app builds on: the home folder, the database, secrets, and the parts of pages."""
