"""Turns an API key into a tenant."""

import hashlib
import os
from collections.abc import Sequence

from laneway.config.schema import Tenant
from laneway.core.errors import SetupError, Unauthenticated, Unavailable
from laneway.core.files import read_keys

_SECRET = os.urandom(32)


class Tenants:
    """Keys are compared as digests under a secret, so the time taken tells nothing about them."""

    def __init__(self, tenants: Sequence[Tenant]) -> None:
        self._by_name = {tenant.name: tenant for tenant in tenants}
        self._by_digest: dict[bytes, Tenant] = {}
        for tenant in tenants:
            owner = f"tenant {tenant.name}"
            for key in read_keys(tenant.api_key_env, tenant.api_key_file, owner, may_be_empty=True):
                if (other := self._by_digest.setdefault(_digest(key), tenant)) is not tenant:
                    cause = f"the tenants {other.name} and {tenant.name} have the same key"
                    raise SetupError(cause)

    def authenticate(self, authorization: str) -> Tenant | None:
        """The tenant behind an `authorization` header, or None if no keys are asked for."""
        if not self._by_name:
            return None
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise Unauthenticated("an API key is required; send `authorization: Bearer KEY`")
        if tenant := self._by_digest.get(_digest(key.strip())):
            return tenant
        raise Unauthenticated("the API key is not valid")

    def get(self, name: str) -> Tenant | None:
        return self._by_name.get(name)

    def knows(self, name: str) -> bool:
        """With no tenants, everything belongs to the one with no name."""
        return name in self._by_name if self._by_name else not name

    def named(self, name: str) -> Tenant | None:
        """For work that was accepted earlier. Its tenant may have been removed since."""
        if not self.knows(name):
            raise Unavailable(f"the tenant {name!r} is no longer configured")
        return self._by_name.get(name)


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), key=_SECRET).digest()
