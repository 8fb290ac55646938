"""`tailtuner web`: a fleet's web server, with no worker and no beat."""

import os
import sys
from argparse import Namespace

from django.conf import settings
from django.contrib.auth.models import User

from console.cli.listening import check_free, local_url, server_command, server_environment


def web(options: Namespace) -> int:
    host, port = options.host, options.port
    check_free(host, port)
    url = next((origin for origin in settings.CSRF_TRUSTED_ORIGINS if "*" not in origin), local_url(host, port))
    print(f"Serving {url}", flush=True)
    if not User.objects.exists():  # Unlike `up`, it makes none: a password printed here would end up in logs.
        print("Nobody can log in yet. Add the first admin with: tailtuner user add NAME --role admin", flush=True)
    os.execve(sys.executable, server_command(host, port), server_environment(host))
