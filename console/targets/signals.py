from console.targets import history  # noqa: F401  # It listens for edits of targets.
