"""The options of the response cache, for a gateway and for a preview alike."""

from typing import Any, Literal

import msgspec

from benchmarks.addresses import check_host
from benchmarks.endpoint import check_api_key, normalise_url
from benchmarks.errors import BadInput, blaming
from benchmarks.options import Options, check_options, option
from benchmarks.units import DAY_S

KEY_VARIABLE = "TAILTUNER_API_KEY_EMBEDDINGS"


def _option(default: Any, text: str, label: str, **more: Any) -> Any:
    return option(default, group="cache", help=text, hint=f"{text[0].upper()}{text[1:]}.", label=label, **more)


class CacheSettings(Options, frozen=True, kw_only=True, forbid_unknown_fields=True):
    match: Literal["off", "exact", "semantic"] = _option(
        "off",
        "reuse replies for exact repeats, or also for similar messages, which risks wrong answers",
        "Match",
        flag="--cache",
    )
    cache_bytes: int = _option(
        2**26, "the cache's size; when it is full, the oldest replies go", "Size (bytes)", range=(1024, 2**36)
    )
    cache_age_s: float = _option(600.0, "how long a reply is kept", "Age", range=(1, 30 * DAY_S))
    embeddings_url: str = _option("", "a server with /v1/embeddings; it gets users' messages", "Embeddings URL")
    embeddings_model: str = _option("", "the embedding model, as that server names it", "Embeddings model")
    embeddings_key: str = _option(
        "", f"that server's key; commands also read {KEY_VARIABLE}", "Embeddings key", is_secret=True
    )
    embeddings_timeout_s: float = _option(
        0.25, "a slower embedding counts as a miss", "Embeddings wait", range=(0.001, 5)
    )
    least_similarity: float = _option(
        0.99, "the lowest cosine similarity that counts as a match", "Least similarity", range=(0.5, 1)
    )
    # A token is a byte or more, so a model that reads 256 tokens reads all of it.
    message_bytes: int = _option(
        250, "a message that is longer than this must match exactly", "Longest message (bytes)", range=(1, 2**16)
    )

    def checked(self) -> "CacheSettings":
        check_options(self)
        with blaming("embeddings_url"):
            if self.match == "semantic" and not (self.embeddings_url and self.embeddings_model):
                raise BadInput("Semantic matching needs an embeddings server. Give its URL and its model.")
            url = self.embeddings_url and normalise_url(self.embeddings_url.rstrip("/").removesuffix("/embeddings"))
            if url:
                check_host(url)
        with blaming("embeddings_key"):
            return msgspec.structs.replace(self, embeddings_url=url, embeddings_key=check_api_key(self.embeddings_key))
