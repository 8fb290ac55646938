"""Changes the arguments of a Deployment that someone else made."""
