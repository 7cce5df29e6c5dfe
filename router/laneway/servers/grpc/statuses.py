"""The one place where the gateway's errors become gRPC statuses with `google.rpc` details."""

from datetime import timedelta
from typing import Any, NoReturn

import grpc
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2

from laneway.core import errors

_CODES: dict[type, grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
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


async def abort(
    context: grpc.aio.ServicerContext[Any, Any], error: errors.GatewayError, request_id: str
) -> NoReturn:
    code = next(_CODES[cls] for cls in type(error).__mro__ if cls in _CODES)
    status = status_pb2.Status(code=code.value[0], message=str(error))
    status.details.add().Pack(details.ErrorInfo(reason=error.code.upper(), domain="laneway"))
    status.details.add().Pack(details.RequestInfo(request_id=request_id))
    trailers: list[tuple[str, str | bytes]] = []
    if error.field:
        violation = {"field": error.field, "description": errors.shorten(error.cause, 200)}
        status.details.add().Pack(details.BadRequest(field_violations=[violation]))
    if error.retry_after_s is not None:
        status.details.add().Pack(details.RetryInfo(retry_delay=timedelta(0, error.retry_after_s)))
        # gRPC's built-in retries ignore RetryInfo and read this.
        trailers.append(("grpc-retry-pushback-ms", str(round(error.retry_after_s * 1e3))))
    trailers.append(("grpc-status-details-bin", status.SerializeToString()))
    await context.abort(code, status.message, tuple(trailers))
