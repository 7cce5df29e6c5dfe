"""Turns an API key into a tenant."""

import hashlib
import hmac
import os
from collections.abc import Mapping, Sequence

from laneway.config.schema import Tenant
from laneway.core.errors import SetupError, Unauthenticated, Unavailable
from laneway.core.files import read_keys

_SECRET = os.urandom(32)


class Tenants:
    """Keys are compared as digests under a secret, so the time taken tells nothing about them."""

    def __init__(self, tenants: Sequence[Tenant]) -> None:
        self._by_name = {tenant.name: tenant for tenant in tenants}
        self._by_digest: dict[bytes, Tenant] = {}
        self._salts = {"": ""}
        for tenant in tenants:
            owner = f"tenant {tenant.name}"
            keys = read_keys(tenant.api_key_env, tenant.api_key_file, owner, may_be_empty=True)
            if keys:
                self._salts[tenant.name] = _cache_salt(keys[0].encode(), tenant.name)
            for key in keys:
                if (other := self._by_digest.setdefault(_digest(key), tenant)) is not tenant:
                    cause = f"the tenants {other.name} and {tenant.name} have the same key"
                    raise SetupError(cause)

    def authenticate(self, authorization: str) -> Tenant | None:
        """Returns the tenant behind an `authorization` header, or None if no keys are asked for."""
        if not self._by_name:
            return None
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise Unauthenticated(
                "an API key is required; send `authorization: Bearer KEY` or `x-api-key`"
            )
        if tenant := self._by_digest.get(_digest(key.strip())):
            return tenant
        raise Unauthenticated("the API key is not valid")

    def cache_salt(self, name: str) -> str:
        """Returns what keeps a tenant from sharing, and so from probing, others' cached prompts.

        It comes from the tenant's first key, so that every replica has the same, also after a
        restart. A tenant with no key has only jobs, and gets one that is this process's own.
        """
        salt = self._salts.get(name)
        return _cache_salt(_SECRET, name) if salt is None else salt

    @property
    def are_several(self) -> bool:
        return len(self._by_name) > 1

    def get(self, name: str) -> Tenant | None:
        return self._by_name.get(name)

    def knows(self, name: str) -> bool:
        """Whether a tenant is configured. With none, everything belongs to the nameless one."""
        return name in self._by_name if self._by_name else not name

    def named(self, name: str) -> Tenant | None:
        """Returns the tenant of work that was accepted earlier, or raises if it is gone."""
        if not self.knows(name):
            raise Unavailable(f"the tenant {name!r} is no longer configured")
        return self._by_name.get(name)


def authorization_in(headers: Mapping[str, str]) -> str:
    """Returns the `authorization` of lower-case headers or metadata, or what `x-api-key` means."""
    key = headers.get("x-api-key")
    return headers.get("authorization") or (f"Bearer {key}" if key else "")


def _cache_salt(secret: bytes, tenant: str) -> str:
    return hmac.new(secret, f"cache salt of {tenant}".encode(), "sha256").hexdigest()[:32]


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), key=_SECRET).digest()
