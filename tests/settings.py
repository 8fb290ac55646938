"""The console's settings, with a throwaway home."""

import atexit
import os
import shutil
import tempfile
import uuid

os.environ["TAILTUNER_HOME"] = tempfile.mkdtemp(prefix="tailtuner-tests-")
atexit.register(shutil.rmtree, os.environ["TAILTUNER_HOME"], ignore_errors=True)

from console.settings import *  # noqa: E402, F403
from console.settings import DATABASES, HOME  # noqa: E402

if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["TEST"] = {"NAME": HOME / "test.sqlite3"}  # A file, which a job's threads can share.
else:
    DATABASES["default"]["TEST"] = {"NAME": f"tailtuner_test_{uuid.uuid4().hex}"}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # Or each test client would begin by reading the details of every static file.
