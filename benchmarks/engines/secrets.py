"""Tells which words of a launch command are secret."""

import re

_SECRET_NAME = re.compile(
    r"(^|_)(API_?KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)|(^|_)(TOKEN|KEY|PASS|PASSWD|AUTH|AUTHORIZATION)$"
    r"|^HFT$"  # llama.cpp's short form of --hf-token.
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]+@")
# A pattern and no parser, so that JSON with a mistake in it gives nothing away either.
_JSON_PAIR = re.compile(r"""(["'])(?P<key>[\w.-]+)\1\s*:\s*(["'])(?P<text>(?:\\.|(?!\3)[^\\])+)""")
_NO_SECRET = re.compile(r"\$\(\w+\)|\$\{\w+\}|\$[A-Z_][A-Z0-9_]*|<.*>|\[[A-Z]+\]")  # A variable, or a special token.


def variable_name(name: str) -> str:
    """Of a flag, or of a key in JSON."""
    return re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-")).upper()


def is_secret(name: str, value: str) -> bool:
    """`name` is that of its variable."""
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value) or secrets_in_json(value))


def secrets_in_json(value: str) -> list[str]:
    return [
        pair["text"]
        for pair in _JSON_PAIR.finditer(value)
        if _SECRET_NAME.search(variable_name(pair["key"])) and not _NO_SECRET.fullmatch(pair["text"])
    ]
