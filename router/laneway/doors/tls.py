"""The doors' certificates. New ones serve the next connection, and disturb no open one."""

import ssl
from typing import Any, NamedTuple, Self

import grpc

from laneway.config.schema import DoorTls
from laneway.core.files import MAX_SECRET_BYTES, read_bounded, tls_context


class Certificates(NamedTuple):
    for_http: ssl.SSLContext
    for_grpc: grpc.ServerCertificateConfiguration

    @classmethod
    def read(cls, tls: DoorTls) -> Self:
        context = tls_context(ssl.Purpose.CLIENT_AUTH, tls.client_ca, tls.cert, tls.key, "tls")
        context.verify_mode = ssl.CERT_REQUIRED if tls.client_ca else ssl.CERT_NONE
        # A resumed session is not checked again, and tickets could renew it without end.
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
    def __init__(self, tls: DoorTls) -> None:
        self.current = self._given_to_grpc = Certificates.read(tls)
        self.http = _CurrentContext(ssl.PROTOCOL_TLS_SERVER)
        self.http.store = self
        self.grpc = grpc.dynamic_ssl_server_credentials(
            self.current.for_grpc, self._changed_for_grpc, bool(tls.client_ca)
        )

    def _changed_for_grpc(self) -> Any:
        given, self._given_to_grpc = self._given_to_grpc, self.current
        return None if given is self._given_to_grpc else self._given_to_grpc.for_grpc
