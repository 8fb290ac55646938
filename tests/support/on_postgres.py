"""Runs a command with DATABASE_URL naming a PostgreSQL server that lasts as long as the command."""

import os
import subprocess
import sys

from tests.support.stack import MissingProgram, Postgres

if __name__ == "__main__":
    try:
        with Postgres() as server:
            sys.exit(subprocess.run(sys.argv[1:], env=os.environ | {"DATABASE_URL": server.url}).returncode)
    except MissingProgram as missing:
        sys.exit(str(missing))
