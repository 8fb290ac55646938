"""`tailtuner web`: a fleet's web server, with no worker and no beat."""

import os
import sys
from argparse import Namespace

from django.conf import settings

from console.accounts.services import FIRST_ADMIN, create_first_admin, login_path
from console.cli.listening import check_free, local_url, server_command, server_environment
from console.database.locks import setup_lock


def web(options: Namespace) -> int:
    host, port = options.host, options.port
    check_free(host, port)
    url = next((origin for origin in settings.CSRF_TRUSTED_ORIGINS if "*" not in origin), local_url(host, port))
    print(f"Serving {url}", flush=True)
    with setup_lock():
        made_admin = create_first_admin() is not None
    if made_admin:  # Its generated password stays untold, because this output ends up in logs.
        print(f"Made the user {FIRST_ADMIN}. Log in (once, within an hour): {url}{login_path()}")
        print(f"Set its password with: tailtuner changepassword {FIRST_ADMIN}", flush=True)
    os.execve(sys.executable, server_command(host, port), server_environment(host))
