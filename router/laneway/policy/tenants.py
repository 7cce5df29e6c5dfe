"""Turns an API key or a client certificate into a tenant, or finds that a key is the admin's."""

import hashlib
import hmac
import math
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from laneway.config.tenants import Admin, Tenant
from laneway.core.errors import SetupError, Unauthenticated, Unavailable
from laneway.core.files import read_keys

ISSUED_PREFIX = "lw-"
#: Stands for a key in the usage of jobs, which outlive the key that made them.
JOB_KEY_ID = "jobs"
_SECRET = os.urandom(32)
_CERTIFICATE_NAME = re.compile(r"cert:.*:[\da-f]{24}")


class Credential(Struct, frozen=True):
    """Whose a call is. With no tenants and no client certificate, it is nobody's."""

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
        #: The names under which the state may still hold a removed tenant's data, each with the ids
        #: of the keys that that tenant had. Other keys wait until the data has been moved.
        self.former_tenants: Mapping[str, Collection[str]] = {}


class Tenants:
    """Keys are compared as digests, so the time taken tells nothing about them.

    With no tenant configured, the holder of each client certificate is a tenant with no limits.
    """

    def __init__(
        self,
        tenants: Sequence[Tenant],
        admin: Admin | None = None,
        issued: IssuedKeys | None = None,
    ) -> None:
        """Reads the keys. It raises only for a variable, which cannot change while a gateway runs.

        A fault in a key file stops that file's keys and no others, and is listed in `problems`.
        """
        self.problems: list[str] = []
        self.has_admin = admin is not None
        self._by_name = {tenant.name: tenant for tenant in tenants}
        self._by_digest: dict[bytes, Credential] = {}
        self._issued = issued
        self._salts = {"": ""}
        # By digest: a key's first owner, and whether that has it from a variable.
        self._owners: dict[bytes, tuple[str, bool]] = {}
        self._shared: set[bytes] = set()
        admin_keys = self._read(admin, "admin") if admin else []
        self._admin_secret = admin_keys[0].encode() if admin_keys else b""
        for tenant in tenants:
            keys = self._read(tenant, f"tenant {tenant.name}")
            if secrets := keys or admin_keys:
                self._salts[tenant.name] = _keyed(
                    secrets[0].encode(), f"cache salt of {tenant.name}"
                )
            for key in keys:
                key_id = f"config-{_keyed(key.encode(), tenant.name)[:8]}"
                self._by_digest[_digest(key)] = Credential(tenant, key_id)
        self._admin_digests = set(map(_digest, admin_keys)) - self._shared
        for digest in self._shared:
            del self._by_digest[digest]

    def _read(self, source: Tenant | Admin, owner: str) -> list[str]:
        keys = read_keys(source.api_key_env, None, owner)
        from_variable = set(keys)
        try:
            keys += read_keys(None, source.api_key_file, owner, isinstance(source, Tenant))
        except SetupError as error:
            self.problems.append(str(error))
        for key in keys:
            is_fixed = key in from_variable
            other, other_is_fixed = self._owners.setdefault(_digest(key), (owner, is_fixed))
            if other != owner:
                cause = f"{other} and {owner} have the same key"
                if other == "admin":
                    cause = f"{owner} has the admin's key"
                if is_fixed and other_is_fixed:
                    raise SetupError(cause)
                self.problems.append(cause)
                self._shared.add(_digest(key))
        return keys

    def authenticate(self, authorization: str, identity: str = "") -> Credential:
        """Returns who is behind an `authorization` header and a certificate's identity, or raises.

        With no tenants, the admin key reaches what was stored without a certificate.
        """
        if not self._by_name:
            is_own = identity and not self.is_admin(authorization)
            return Credential(_certificate_tenant(identity)) if is_own else NOBODY
        if not (key := _bearer(authorization)):
            raise Unauthenticated(
                "an API key is required; send `authorization: Bearer KEY` or `x-api-key`"
            )
        if credential := self._by_digest.get(_digest(key)):
            former_ids = self._issued.former_tenants.get(credential.name) if self._issued else None
            if former_ids is not None and credential.key_id not in former_ids:
                raise Unavailable("the tenant is being added", retry_after_s=2)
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
            # No caller can choose its salt, so a certificate's need not be secret.
            is_shared = is_certificate_name(name)
            salt = _keyed((self._admin_secret or b"certificate") if is_shared else _SECRET, name)
        return _keyed(salt.encode(), callers_salt) if callers_salt else salt

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    @property
    def are_several(self) -> bool:
        return len(self._by_name) > 1

    def get(self, name: str) -> Tenant | None:
        if not self._by_name and is_certificate_name(name):
            return _certificate_tenant(name)
        return self._by_name.get(name)

    def knows(self, name: str) -> bool:
        """Whether a tenant exists. With none configured, the nameless one and certificates do."""
        if self._issued and name in self._issued.former_tenants:
            return False  # The work may be that of a removed tenant of the same name.
        return self.get(name) is not None or not (name or self._by_name)

    def named(self, name: str) -> Tenant | None:
        """Returns the tenant of work that was accepted earlier, or raises if it is gone."""
        if not self.knows(name):
            raise Unavailable(f"the tenant {name!r} is no longer configured")
        return self.get(name)


def certificate_tenant_name(label: str, identity: bytes) -> str:
    """Returns a certificate's tenant name: a label to read, and a digest to tell holders apart."""
    word = re.sub(r"[^A-Za-z0-9._/-]+", "-", label)[-32:]
    return f"cert:{word}:{hashlib.sha256(identity).hexdigest()[:24]}"


def is_certificate_name(name: str) -> bool:
    return bool(_CERTIFICATE_NAME.fullmatch(name))


@lru_cache(1024)
def _certificate_tenant(name: str) -> Tenant:
    return Tenant(name=name)


def authorization_in(headers: Mapping[str, str]) -> str:
    """Returns the `authorization` of lower-case headers or metadata, or what `x-api-key` means."""
    key = headers.get("x-api-key")
    return headers.get("authorization") or (f"Bearer {key}" if key else "")


def stored_hash(key: str) -> bytes:
    """An issued key is long and random, so a fast hash is enough."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _bearer(authorization: str) -> str:
    scheme, _, key = authorization.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _keyed(secret: bytes, text: str) -> str:
    return hmac.new(secret, text.encode(), "sha256").hexdigest()[:32]


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), key=_SECRET).digest()
