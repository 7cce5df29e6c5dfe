"""Authenticates a tenant by its key, token or client certificate, and the admin by its key."""

import hashlib
import hmac
import math
import os
import re
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from laneway.config.tenants import Admin, Tenant
from laneway.core.errors import Forbidden, SetupError, Unauthenticated, Unavailable
from laneway.core.files import read_keys
from laneway.policy.signing_keys import SigningKeys
from laneway.policy.tokens import TokenVerifier, has_claims

ISSUED_PREFIX = "lw-"
#: The key id under which jobs' usage is recorded, since a job can outlive its key.
JOB_KEY_ID = "jobs"
MAX_VERIFIED_TOKENS = 20_000
_SECRET = os.urandom(32)
_CERTIFICATE_NAME = re.compile(r"cert:.*:[\da-f]{24}")


class Credential(Struct, frozen=True):
    """The identity behind a call. It is empty if there are no tenants and no certificate."""

    tenant: Tenant | None = None
    key_id: str = ""
    #: The end user that a token names.
    user: str = ""
    #: The name of its key's own budget, if the key has limits.
    account: str = ""
    #: Whether a browser would send it unasked from any web page, as it does a certificate.
    is_ambient: bool = False

    @property
    def name(self) -> str:
        return self.tenant.name if self.tenant else ""


NOBODY = Credential(is_ambient=True)


class Certificate(NamedTuple):
    """What a client certificate says of its holder."""

    #: The tenant name that the holder gets when no tenants are configured.
    holder: str
    #: Its subject alternative names, or if it has none, its common name.
    names: tuple[str, ...] = ()


class _VerifiedToken(NamedTuple):
    credential: Credential
    expires_at: float
    #: The issuer's keys at the time of verification. If they change, the token is verified again.
    keys: SigningKeys


class IssuedKey(Struct, frozen=True):
    id: str
    tenant: str
    #: A Unix time.
    ends_at: float = math.inf
    account: str = ""


class IssuedKeys:
    """The keys that are kept in the state, as last read."""

    def __init__(self) -> None:
        #: None until they have been read.
        self.by_hash: Mapping[bytes, IssuedKey] | None = None
        #: Maps each name that may still hold a removed tenant's data to that tenant's key ids. Any
        #: other key under the name is refused until the data has been moved.
        self.former_tenants: Mapping[str, Collection[str]] = {}


class Tenants:
    """Authenticates calls. Keys are compared as digests, which prevents timing attacks.

    With no tenant configured, the holder of each client certificate is a tenant with no limits.
    """

    def __init__(
        self,
        tenants: Sequence[Tenant],
        admin: Admin | None = None,
        issued: IssuedKeys | None = None,
        tokens: TokenVerifier | None = None,
    ) -> None:
        """Reads the keys, and raises if an environment variable is at fault.

        A bad key file can be mended while the gateway runs, so it only disables its own keys, and
        is listed in `problems`.
        """
        self.problems: list[str] = [tokens.problem] if tokens and tokens.problem else []
        self.has_admin = admin is not None
        self._by_name = {tenant.name: tenant for tenant in tenants}
        self._by_digest: dict[bytes, Credential] = {}
        self._issued, self._tokens = issued, tokens
        self._by_claims: list[Credential] = []
        self._by_certificate: dict[str, Credential] = {}
        self._verified: OrderedDict[bytes, _VerifiedToken] = OrderedDict()
        self._salts = {"": ""}
        # Maps a key's digest to its first owner, and to whether it came from a variable.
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
            if tenant.claims and tokens:
                own = _keyed(tokens.settings.issuer.encode(), f"{tenant.name} {tenant.claims}")
                self._by_claims.append(Credential(tenant, f"jwt-{own[:8]}"))
            for name in sorted(tenant.certificate):
                key_id = f"cert-{_keyed(name.encode(), tenant.name)[:8]}"
                self._by_certificate[name] = Credential(tenant, key_id, is_ambient=True)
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

    def authenticate(
        self, authorization: str, certificate: Certificate | None = None
    ) -> Credential:
        """Returns who is behind an `authorization` header and a client certificate, or raises.

        With no tenants, the admin key reaches what was stored without a certificate.
        """
        if not self._by_name:
            if certificate and not self.is_admin(authorization):
                return Credential(_certificate_tenant(certificate.holder), is_ambient=True)
            return NOBODY
        key = _bearer(authorization)
        if not (credential := self._by_digest.get(digest := _digest(key))):
            if self._issued and key.startswith(ISSUED_PREFIX):
                return self._by_issued_key(self._issued, key)
            if self._tokens and key.count(".") == 2:
                credential = self._by_token(self._tokens, key, digest)
            else:  # SDKs always send a key, so an unknown key must not hide a certificate.
                credential = self._by_names(certificate.names if certificate else (), key)
        former_ids = self._issued.former_tenants.get(credential.name) if self._issued else None
        if former_ids is not None and credential.key_id not in former_ids:
            raise Unavailable("the tenant is being added", retry_after_s=2)
        return credential

    def _by_issued_key(self, keys: IssuedKeys, key: str) -> Credential:
        if keys.by_hash is None:
            raise Unavailable("the issued keys have not been read yet", retry_after_s=2)
        issued = keys.by_hash.get(stored_hash(key))
        if not (issued and issued.ends_at > time.time() and issued.tenant in self._by_name):
            raise self._refusal(key)
        return Credential(self._by_name[issued.tenant], issued.id, account=issued.account)

    def _by_token(self, tokens: TokenVerifier, token: str, digest: bytes) -> Credential:
        """Verifies a token, and returns the first tenant whose claims it has."""
        known = self._verified.get(digest)
        if known and known.keys is tokens.keys and time.time() < known.expires_at:
            return known.credential
        claims = tokens.verify(token)
        for credential in self._by_claims:
            if credential.tenant and has_claims(claims, credential.tenant.claims or {}):
                break
        else:
            raise Forbidden("the token is valid, but its claims match no tenant")
        credential = replace(credential, user=str(claims.get(tokens.settings.user_claim) or ""))
        if len(self._verified) >= MAX_VERIFIED_TOKENS:
            self._verified.popitem(last=False)
        self._verified[digest] = _VerifiedToken(credential, float(claims["exp"]), tokens.keys)
        return credential

    def _by_names(self, names: Sequence[str], key: str) -> Credential:
        for name in names:
            if credential := self._by_certificate.get(name):
                return credential
        raise self._refusal(key)

    def _refusal(self, key: str) -> Unauthenticated:
        if not key:
            wanted = "an API key or a token" if self._tokens else "an API key"
            how = "send `authorization: Bearer KEY` or `x-api-key`"
            return Unauthenticated(f"{wanted} is required; {how}")
        if _digest(key) in self._admin_digests:
            return Unauthenticated("this call needs a tenant's key, but it has the admin's key")
        return Unauthenticated("the API key is not valid")

    def is_admin(self, authorization: str) -> bool:
        return _digest(_bearer(authorization)) in self._admin_digests

    def configured_keys(self) -> list[Credential]:
        """Returns a credential for each key, set of claims and certificate in the configuration."""
        return [*self._by_digest.values(), *self._by_claims, *self._by_certificate.values()]

    def cache_salt(self, name: str, callers_salt: str = "") -> str:
        """Returns the salt that keeps a tenant from sharing or probing others' cached prompts.

        The salt is derived from the tenant's first key, or else from the admin's, so it is the same
        on every replica and after a restart. With neither key it is derived from the name, which is
        safe because callers cannot choose their tenant's salt. `callers_salt` divides the tenant's
        cache further, for example by version of the weights.
        """
        if (salt := self._salts.get(name)) is None:
            salt = _keyed(self._admin_secret or b"certificate", name)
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
        """Whether a tenant exists. With none configured, "" and certificate holders exist."""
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
    """Returns the `authorization` header, or builds it from an API key header."""
    key = headers.get("x-api-key") or headers.get("api-key")
    return headers.get("authorization") or (f"Bearer {key}" if key else "")


def stored_hash(key: str) -> bytes:
    """Hashes an issued key for storage. The key is long and random, so a fast hash is enough."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _bearer(authorization: str) -> str:
    scheme, _, key = authorization.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _keyed(secret: bytes, text: str) -> str:
    return hmac.new(secret, text.encode(), "sha256").hexdigest()[:32]


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), key=_SECRET).digest()
