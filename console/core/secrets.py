"""Credentials, encrypted at rest under a key derived from the secret key."""

import base64

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from django.utils.crypto import salted_hmac
from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.urls import WITHHELD, shown_url

_FORMAT = "1:"


class Secrets(msgspec.Struct, frozen=True, kw_only=True):
    api_key: str = ""
    headers: dict[str, str] = {}
    command: dict[str, str] = {}  # The values of the command's placeholders.
    ssh_key: str = ""
    kubeconfig: str = ""
    urls: dict[str, str] = {}  # From a URL as it is stored and shown, to the whole of it.
    embeddings_key: str | msgspec.UnsetType = msgspec.UNSET  # Left out if unset, since studies keep a digest of these.
    live_token: str | msgspec.UnsetType = msgspec.UNSET  # Likewise.

    def __repr__(self) -> str:
        return "Secrets(…)"

    def whole_url(self, shown: str) -> str:
        return self.urls.get(shown, shown)

    def url_to_call(self, shown: str) -> str:
        """Without its query if that was lost with a secret key, so that the server says what is missing."""
        return self.whole_url(shown).removesuffix(WITHHELD)

    def with_urls(self, *whole: str) -> "Secrets":
        """Also holds what `shown_url` leaves out of these."""
        return replace(self, urls=self.urls | {shown_url(url): url for url in whole if shown_url(url) != url})

    def without_urls(self) -> "Secrets":
        return replace(self, urls={})

    def seal(self) -> str:
        return "" if self == Secrets() else _FORMAT + _cipher().encrypt(msgspec.json.encode(self)).decode()

    @classmethod
    def unseal(cls, sealed: str) -> "Secrets":
        try:
            return msgspec.json.decode(_cipher().decrypt(sealed.removeprefix(_FORMAT)), type=cls) if sealed else cls()
        except InvalidToken:
            raise BadInput(
                "The target's credentials were stored under another secret key. "
                "Set TAILTUNER_SECRET_KEY back, or edit the target and enter them again."
            ) from None

    @classmethod
    def unseal_or_empty(cls, sealed: str) -> "Secrets":
        """For work that must go on under another secret key, such as the edit that enters them again."""
        try:
            return cls.unseal(sealed)
        except BadInput:
            return cls()


def _cipher() -> Fernet:
    return Fernet(base64.urlsafe_b64encode(salted_hmac("tailtuner.secrets", "", algorithm="sha256").digest()))
