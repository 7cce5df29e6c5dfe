"""The public keys that sign callers' tokens: from a file, or by OpenID Connect discovery."""

import asyncio
import contextlib
import logging
import math
from http.client import HTTPException
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from laneway.config.tenants import is_safe_for_keys
from laneway.core.errors import SetupError, Unavailable, quote
from laneway.core.fetch import fetch
from laneway.core.files import read_bounded
from laneway.core.hosts import is_loopback
from laneway.core.section import split_url
from laneway.core.text import decode_text

REFRESH_EVERY_S = 300.0
#: The minimum time between fetches that callers trigger, and the delay after a failed fetch.
RETRY_AFTER_S = 5.0
TIMEOUT_S = 5.0
MAX_DOCUMENT_BYTES, MAX_KEYS, MIN_RSA_BITS = 1 << 20, 200, 2048

_PUBLIC_FIELDS = ("kty", "alg", "crv", "n", "e", "x", "y")
_RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")

log = logging.getLogger(__name__)


class SigningKey(NamedTuple):
    public_key: Any
    #: The algorithms come from the key, so that a token cannot choose a weaker one.
    algorithms: tuple[str, ...]


#: The keys by their ids. A key with no id is under the empty string.
SigningKeys = dict[str, SigningKey]


class KeysPending(Unavailable):
    """The issuer's keys are being fetched. Wait for `fetched`, and then try the token again."""

    def __init__(self, fetched: asyncio.Event) -> None:
        super().__init__("the issuer's signing keys are being fetched", retry_after_s=1)
        self.fetched = fetched


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str


class IssuerKeys:
    """Keeps an issuer's keys up to date. While the issuer is down, the last keys stay in use."""

    def __init__(self) -> None:
        #: This dict is replaced only when the keys change, so `is` detects a change.
        self.keys: SigningKeys = {}
        self.issuer = ""
        #: Why the last fetch failed, if it did.
        self.problem = ""
        self._wanted, self._fetched = asyncio.Event(), asyncio.Event()
        self._was_asked, self._quiet_until = False, -math.inf

    def follow(self, issuer: str) -> None:
        """Switches to another issuer. An empty string means no issuer."""
        if issuer != self.issuer:
            self.issuer, self.keys, self.problem = issuer, {}, ""
            self._wanted.set()

    def look_again(self) -> None:
        """Starts a fetch for an unknown key id. Raises while a fetch is pending or has failed."""
        if not self._wanted.is_set() and monotonic() >= self._quiet_until:
            self._was_asked = True
            self._wanted.set()
        if self._wanted.is_set():
            raise KeysPending(self._fetched)
        if self.problem:
            cause = "the issuer's signing keys cannot be fetched"
            raise Unavailable(cause, retry_after_s=RETRY_AFTER_S)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_AFTER_S if self.problem else REFRESH_EVERY_S):
                    await self._wanted.wait()
            self._wanted.set()
            if issuer := self.issuer:
                await self._refresh(issuer)
            if issuer == self.issuer:
                if self._was_asked or self.problem:
                    self._was_asked, self._quiet_until = False, monotonic() + RETRY_AFTER_S
                self._wanted.clear()
                self._fetched.set()
                self._fetched = asyncio.Event()

    async def _refresh(self, issuer: str) -> None:
        keys, problem = self.keys, ""
        try:
            async with asyncio.timeout(2 * TIMEOUT_S):
                keys = await asyncio.to_thread(discover_keys, issuer)
        except (SetupError, TimeoutError) as error:
            problem = str(error) or "jwt: the issuer is too slow to answer"
        if issuer == self.issuer:
            if problem and problem != self.problem:
                log.error("the issuer's keys cannot be fetched", extra={"cause": problem})
            self.keys, self.problem = self.keys if keys == self.keys else keys, problem


def discover_keys(issuer: str) -> SigningKeys:
    """Fetches an issuer's keys, or raises `SetupError`. It blocks."""
    url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
    try:
        found = msgspec.json.decode(_get(url), type=_Discovery)
        if found.issuer != issuer:
            raise ValueError(f"it names the issuer {quote(found.issuer)}; write exactly that")
        if not is_safe_for_keys(found.jwks_uri):
            raise ValueError("its jwks_uri does not begin with https://")
        return _parse_keys(_get(url := found.jwks_uri))
    except (OSError, HTTPException, ValueError, RecursionError) as error:
        raise SetupError(f"jwt: {url}: {getattr(error, 'reason', error)}") from None


def read_key_set(path: Path) -> SigningKeys:
    """Reads a JSON Web Key Set from a file, or raises `SetupError`."""
    try:
        content = read_bounded(path, MAX_DOCUMENT_BYTES, waits_for_writer=False)
        keys = _parse_keys(decode_text(content, "replace"))
    except SetupError as error:
        raise SetupError(f"jwt: {error}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"jwt: {path} is not a JSON Web Key Set: {error}") from None
    if not keys:
        raise SetupError(f"jwt: {path} has no RSA, EC or Ed25519 key for signatures")
    return keys


def _get(url: str) -> str:
    is_external = not is_loopback(split_url(url).hostname or "")
    return fetch(url, TIMEOUT_S, MAX_DOCUMENT_BYTES, is_external=is_external).text()


def _parse_keys(document: str) -> SigningKeys:
    """Parses a key set, skipping shared secrets, short keys and encryption keys."""
    import jwt  # A gateway with no issuer does not load it.

    if len(listed := msgspec.json.decode(document, type=_KeySet).keys) > MAX_KEYS:
        raise ValueError(f"it may have at most {MAX_KEYS} keys")
    keys = {}
    for fields in listed:
        kind = fields.get("kty")
        if kind in ("RSA", "EC", "OKP") and fields.get("use", "sig") == "sig":
            with contextlib.suppress(jwt.PyJWTError, NotImplementedError, TypeError, ValueError):
                key = jwt.PyJWK({name: fields[name] for name in _PUBLIC_FIELDS if name in fields})
                if kind != "RSA" or key.key.key_size >= MIN_RSA_BITS:
                    is_open = kind == "RSA" and "alg" not in fields
                    algorithms = _RSA_ALGORITHMS if is_open else (key.algorithm_name,)
                    keys[str(fields.get("kid", ""))] = SigningKey(key.key, algorithms)
    return keys
