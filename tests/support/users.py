"""Traffic that is not tailtuner's: users who keep asking, through restarts of the server.

Usage: users.py URL COUNT SECONDS [OUTPUT_TOKENS]
"""

import http.client
import json
import sys
import threading
import time
from urllib.parse import urlsplit

url, count, seconds, tokens = [*sys.argv[1:], "8"][:4]
ends_at = time.monotonic() + float(seconds)
body = json.dumps({"model": "demo", "prompt": "a user asks", "max_tokens": int(tokens), "ignore_eos": True})


def keep_asking():
    while time.monotonic() < ends_at:
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
        try:
            connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
            connection.getresponse().read()
        except (OSError, http.client.HTTPException):
            time.sleep(0.2)
        finally:
            connection.close()


users = [threading.Thread(target=keep_asking) for _ in range(int(count))]
for user in users:
    user.start()
for user in users:
    user.join()
