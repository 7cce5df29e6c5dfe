"""The one place where the gateway's errors become gRPC statuses with `google.rpc` details."""

from base64 import b64encode
from datetime import timedelta
from urllib.parse import quote

import grpc
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2

from laneway.core import errors
from laneway.servers.grpc.stream import Fields

_CODES: dict[type, grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.MessageTooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.BadFraming: grpc.StatusCode.INTERNAL,
    errors.UnknownRoute: grpc.StatusCode.UNIMPLEMENTED,
    errors.UnsupportedEncoding: grpc.StatusCode.UNIMPLEMENTED,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnknownModel: grpc.StatusCode.NOT_FOUND,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Conflict: grpc.StatusCode.FAILED_PRECONDITION,
    errors.OverQuota: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.SlowReader: grpc.StatusCode.ABORTED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.GatewayFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.GatewayError: grpc.StatusCode.INTERNAL,
    errors.BackendError: grpc.StatusCode.UNAVAILABLE,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}


_UNESCAPED = "".join(map(chr, range(32, 127))).replace("%", "")


def trailers_for(error: errors.GatewayError, request_id: str) -> Fields:
    code = next(_CODES[cls] for cls in type(error).__mro__ if cls in _CODES)
    status = status_pb2.Status(code=code.value[0], message=str(error))
    status.details.add().Pack(details.ErrorInfo(reason=error.code.upper(), domain="laneway"))
    if request_id:
        status.details.add().Pack(details.RequestInfo(request_id=request_id))
    trailers = [*_status(code, status.message)]
    if error.field:
        violation = {"field": error.field, "description": errors.shorten(error.cause, 200)}
        status.details.add().Pack(details.BadRequest(field_violations=[violation]))
    if error.retry_after_s is not None:
        status.details.add().Pack(details.RetryInfo(retry_delay=timedelta(0, error.retry_after_s)))
        # gRPC's built-in retries ignore RetryInfo and read this.
        trailers.append((b"grpc-retry-pushback-ms", b"%d" % round(error.retry_after_s * 1e3)))
    encoded = b64encode(status.SerializeToString()).rstrip(b"=")
    return *trailers, (b"grpc-status-details-bin", encoded)


def _status(code: grpc.StatusCode, message: str) -> Fields:
    # HTTP/2 forbids a space at either end of a value.
    text = quote(message.strip(), _UNESCAPED).encode()
    return (b"grpc-status", b"%d" % code.value[0]), (b"grpc-message", text)


OK: Fields = ((b"grpc-status", b"0"),)
DEADLINE_EXCEEDED = _status(grpc.StatusCode.DEADLINE_EXCEEDED, "the deadline has passed")
#: It has no request id, so that it is built only once.
SATURATED = trailers_for(errors.Saturated(), "")
