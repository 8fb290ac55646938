"""A URL's query can hold a token, so it is sent and never shown."""

import re

WITHHELD = "?…"
_PUBLIC_QUERY = re.compile(r"api-version=[\w.-]*")


def shown_url(url: str) -> str:
    """Also without a login, which an earlier release may have stored."""
    address, mark, query = re.sub(r"://[^/?]*@", "://…@", url, count=1).partition("?")
    return address + (WITHHELD if query and not _PUBLIC_QUERY.fullmatch(query) else mark + query)
