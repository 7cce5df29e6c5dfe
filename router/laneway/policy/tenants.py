"""Turns an API key into a tenant, or finds that it is the admin's."""

import hashlib
import hmac
import math
import os
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct

from laneway.config.schema import Admin, Tenant
from laneway.core.errors import SetupError, Unauthenticated, Unavailable
from laneway.core.files import read_keys

ISSUED_PREFIX = "lw-"
#: Stands for a key in the usage of jobs, which outlive the key that made them.
JOB_KEY_ID = "jobs"
_SECRET = os.urandom(32)


class Credential(Struct, frozen=True):
    """Whose a call is. With no tenants configured, it is nobody's."""

    tenant: Tenant | None = None
    key_id: str = ""

    @property
    def name(self) -> str:
        return self.tenant.name if self.tenant else ""


NOBODY = Credential()


class IssuedKey(Struct, frozen=True):
    id: str
    tenant: str
    #: On the Unix clock.
    ends_at: float = math.inf


class IssuedKeys:
    """The keys that are kept in the state, as last read."""

    def __init__(self) -> None:
        #: None until they have been read.
        self.by_hash: Mapping[bytes, IssuedKey] | None = None


class Tenants:
    """Keys are compared as digests, so the time taken tells nothing about them."""

    def __init__(
        self,
        tenants: Sequence[Tenant],
        admin: Admin | None = None,
        issued: IssuedKeys | None = None,
    ) -> None:
        self._by_name = {tenant.name: tenant for tenant in tenants}
        self._by_digest: dict[bytes, Credential] = {}
        self._issued = issued
        self._salts = {"": ""}
        admin_keys = read_keys(admin.api_key_env, admin.api_key_file, "admin") if admin else []
        self._admin_digests = set(map(_digest, admin_keys))
        for tenant in tenants:
            owner = f"tenant {tenant.name}"
            keys = read_keys(tenant.api_key_env, tenant.api_key_file, owner, may_be_empty=True)
            if secrets := keys or admin_keys:
                self._salts[tenant.name] = _keyed(
                    secrets[0].encode(), f"cache salt of {tenant.name}"
                )
            for key in keys:
                own = Credential(tenant, f"config-{_keyed(key.encode(), tenant.name)[:8]}")
                if (other := self._by_digest.setdefault(_digest(key), own)).tenant is not tenant:
                    cause = f"the tenants {other.name} and {tenant.name} have the same key"
                    raise SetupError(cause)
                if _digest(key) in self._admin_digests:
                    raise SetupError(f"the tenant {tenant.name} has the admin's key")

    def authenticate(self, authorization: str) -> Credential:
        """Returns who is behind an `authorization` header, or raises."""
        if not self._by_name:
            return NOBODY
        key = _bearer(authorization)
        if credential := self._by_digest.get(_digest(key)):
            return credential
        if self._issued and key.startswith(ISSUED_PREFIX):
            if self._issued.by_hash is None:
                raise Unavailable("the issued keys have not been read yet", retry_after_s=2)
            issued = self._issued.by_hash.get(stored_hash(key))
            if issued and issued.ends_at > time.time() and issued.tenant in self._by_name:
                return Credential(self._by_name[issued.tenant], issued.id)
        if _digest(key) in self._admin_digests:
            raise Unauthenticated("this needs a tenant's key, and that is the admin's")
        raise Unauthenticated("the API key is not valid")

    @property
    def has_admin(self) -> bool:
        return bool(self._admin_digests)

    def is_admin(self, authorization: str) -> bool:
        return _digest(_bearer(authorization)) in self._admin_digests

    def configured_keys(self) -> list[Credential]:
        return list(self._by_digest.values())

    def cache_salt(self, name: str, callers_salt: str = "") -> str:
        """Returns what keeps a tenant from sharing, and so from probing, others' cached prompts.

        It comes from the tenant's first key, or else the admin's, so that every replica has the
        same, also after a restart. With neither, it is this process's own. A caller's salt divides
        its tenant's cache further, as a trainer's does for each version of the weights.
        """
        if (salt := self._salts.get(name)) is None:
            salt = _keyed(_SECRET, name)
        return _keyed(salt.encode(), callers_salt) if callers_salt else salt

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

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


def stored_hash(key: str) -> bytes:
    """An issued key is long and random, so a fast hash is enough."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _bearer(authorization: str) -> str:
    scheme, _, key = authorization.strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise Unauthenticated(
            "an API key is required; send `authorization: Bearer KEY` or `x-api-key`"
        )
    return key.strip()


def _keyed(secret: bytes, text: str) -> str:
    return hmac.new(secret, text.encode(), "sha256").hexdigest()[:32]


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), key=_SECRET).digest()
