#!/usr/bin/env python3
"""The `tailtuner` command, which also takes Django's own management commands."""

from tailtuner import main

if __name__ == "__main__":
    main()
