"""The servers' certificates, and the identities in callers' certificates.

A new certificate serves the next connection, and disturbs no open one.
"""

import ssl
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, Self

import msgspec

from laneway.config.servers import ServerTls
from laneway.core.files import tls_context
from laneway.policy.tenants import Certificate, certificate_tenant_name


class Certificates(NamedTuple):
    for_http: ssl.SSLContext
    for_grpc: ssl.SSLContext

    @classmethod
    def read(cls, tls: ServerTls) -> Self:
        return cls(_context(tls, "http/1.1"), _context(tls, "h2"))


def _context(tls: ServerTls, protocol: str) -> ssl.SSLContext:
    context = tls_context(ssl.Purpose.CLIENT_AUTH, tls.client_ca, tls.cert, tls.key, "tls")
    context.verify_mode = ssl.CERT_REQUIRED if tls.client_ca else ssl.CERT_NONE
    context.set_alpn_protocols([protocol])
    # A resumed session is not checked again, and tickets could renew it without end.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context


class _CurrentContext(ssl.SSLContext):
    """Gives each connection to the current context, before its handshake.

    A switch in `sni_callback` would be too late: by then, a TLS 1.2 session from before a change
    of authority has been resumed from the first context's cache.
    """

    current: Callable[[], ssl.SSLContext]

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return self.current().wrap_bio(*args, **options)


class CertificateStore:
    def __init__(self, tls: ServerTls) -> None:
        self.current = Certificates.read(tls)

    def context(self, is_grpc: bool) -> ssl.SSLContext:
        context = _CurrentContext(ssl.PROTOCOL_TLS_SERVER)
        context.current = lambda: self.current.for_grpc if is_grpc else self.current.for_http
        return context


def identity_of(connection: ssl.SSLObject) -> Certificate | None:
    der = connection.getpeercert(binary_form=True)
    return _identity(ssl.DER_cert_to_PEM_cert(der).encode()) if der else None


@lru_cache(1024)
def _identity(pem: bytes) -> Certificate:
    """Returns the names of a certificate's holder, which stay the same when it is renewed."""
    from cryptography import x509  # A gateway that asks for no certificate does not load it.

    try:
        certificate = x509.load_pem_x509_certificate(pem)
        subject, extensions = list(certificate.subject), certificate.extensions
    except (
        ValueError,
        x509.InvalidVersion,
        x509.DuplicateExtension,
        x509.UnsupportedGeneralNameType,
    ):
        # OpenSSL, which is less strict, accepted it. Its holder is known by this certificate alone.
        return Certificate(certificate_tenant_name("", b"".join(pem.split())))
    names = sorted(
        str(name.value)
        for extension in extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    )
    if names:  # Issuers that name a holder there may put a serial number in the subject.
        lasting = x509.NameOID.COMMON_NAME, x509.NameOID.ORGANIZATION_NAME
        subject = [each for each in subject if each.oid in lasting]
    common_names = [str(each.value) for each in subject if each.oid == x509.NameOID.COMMON_NAME]
    whole = msgspec.json.encode([names, sorted(each.rfc4514_string() for each in subject)])
    holder = certificate_tenant_name([*common_names, *names, ""][0], whole)
    return Certificate(holder, tuple(names or common_names))
