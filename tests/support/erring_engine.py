"""The emulator, except that with max_num_seqs 5 it is healthy and answers its API with errors."""

import sys

from emulator.api import Api
from emulator.main import main

answer = Api.__call__


async def err(api, scope, receive, send):
    if not scope["path"].startswith("/v1"):
        return await answer(api, scope, receive, send)
    await send({"type": "http.response.start", "status": 500})
    await send({"type": "http.response.body", "body": b"made to err"})


if sys.argv[sys.argv.index("--max-num-seqs") + 1] == "5":
    Api.__call__ = err
main()
