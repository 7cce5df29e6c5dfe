"""The servers' certificates, and the identities in callers' certificates.

A new certificate serves the next connection, and disturbs no open one.
"""

import ssl
from functools import lru_cache
from typing import Any, NamedTuple, Self

import grpc
import msgspec

from laneway.config.sections import ServerTls
from laneway.core.files import MAX_SECRET_BYTES, read_bounded, tls_context
from laneway.policy.tenants import certificate_tenant_name


class Certificates(NamedTuple):
    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration

    @classmethod
    def read(cls, tls: ServerTls) -> Self:
        context = tls_context(ssl.Purpose.CLIENT_AUTH, tls.client_ca, tls.cert, tls.key, "tls")
        context.verify_mode = ssl.CERT_REQUIRED if tls.client_ca else ssl.CERT_NONE
        # A resumed session is not checked again, and requests could renew it without end.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        key, cert = (read_bounded(path, MAX_SECRET_BYTES) for path in (tls.key, tls.cert))
        authority = read_bounded(tls.client_ca, MAX_SECRET_BYTES) if tls.client_ca else None
        return cls(context, grpc.ssl_server_certificate_configuration([(key, cert)], authority))


class _CurrentContext(ssl.SSLContext):
    """Gives each connection to the current context, before its handshake.

    A switch in `sni_callback` would be too late: by then, a TLS 1.2 session from before a change
    of authority has been resumed from the first context's cache.
    """

    store: "CertificateStore"

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return self.store.current.for_http.wrap_bio(*args, **options)


class CertificateStore:
    def __init__(self, tls: ServerTls) -> None:
        self.current = self._given_to_grpc = Certificates.read(tls)
        self.http = _CurrentContext(ssl.PROTOCOL_TLS_SERVER)
        self.http.store = self
        self.grpc = grpc.dynamic_ssl_server_credentials(
            self.current.for_grpc, self._changed_for_grpc, bool(tls.client_ca)
        )

    def _changed_for_grpc(self) -> Any:
        given, self._given_to_grpc = self._given_to_grpc, self.current
        return None if given is self._given_to_grpc else self._given_to_grpc.for_grpc


def http_identity(connection: ssl.SSLObject) -> str:
    der = connection.getpeercert(binary_form=True)
    return _identity(ssl.DER_cert_to_PEM_cert(der).encode()) if der else ""


def grpc_identity(context: Any) -> str:
    certificates = context.auth_context().get("x509_pem_cert")
    return _identity(certificates[0]) if certificates else ""


@lru_cache(1024)
def _identity(pem: bytes) -> str:
    """Returns a name for a certificate's holder, which stays the same when it is renewed."""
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
        return certificate_tenant_name("", b"".join(pem.split()))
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
    return certificate_tenant_name([*common_names, *names, ""][0], whole)
