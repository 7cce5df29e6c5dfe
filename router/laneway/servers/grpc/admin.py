"""The methods of `laneway.v1.AdminService`."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
from google.protobuf.timestamp_pb2 import Timestamp

from laneway.admin.controls import BackendStanding, Controls
from laneway.admin.ledger import Ledger
from laneway.admin.recent import RecentRequests
from laneway.admin.reports import RequestReport
from laneway.core.errors import Forbidden, Unauthenticated
from laneway.policy.tenants import Certificate
from laneway.servers.grpc.rpc import Rpc
from laneway.serving.permits import Permit, Permits
from laneway.state.controls import KeyRow
from laneway.state.usage import SUMS, Amounts
from laneway.v1 import admin_pb2 as pb

# No tenant can have this name.
_ADMIN = "(admin)"
_MAX_SECONDS = 100 * 365 * 86_400
_DURATIONS = {
    "prefill_s": "prefill_time",
    "transfer_s": "transfer_time",
    "first_step_s": "first_step_time",
    "target_ttft_s": "ttft_target",
    "predicted_ttft_s": "predicted_ttft",
    "ttft_s": "ttft",
    "start_s": "start_offset",
    "queue_s": "queue_time",
    "total_s": "total_time",
}


@dataclass(slots=True)
class AdminService:
    permits: Permits
    ledger: Ledger
    controls: Controls
    recent: RecentRequests

    def let_in(self, authorization: str, certificate: Certificate | None, method: str) -> Permit:
        """Checks a call's key. The admin's call takes no slot, so it works in a flood."""
        tenants = self.permits.tenants
        if not tenants.has_admin:
            raise Forbidden("this gateway has no `admin` in its configuration")
        if tenants.is_admin(authorization):
            return self.permits.hold_for(_ADMIN)
        if not (tenants.names and (credential := tenants.authenticate(authorization, certificate))):
            raise Unauthenticated("the admin key is not valid")
        if method != "GetUsage":
            raise Forbidden("this method needs the admin key, not a tenant's key")
        return self.permits.enter(credential, 0, generates=False)

    async def GetUsage(self, request: pb.GetUsageRequest, rpc: Rpc) -> pb.GetUsageResponse:
        since, until = (_seconds(request, name) for name in ("start_time", "end_time"))
        by, tenant = list(request.group_by), None if rpc.permit.name == _ADMIN else rpc.permit.name
        sums = await self.ledger.report(since, until, by, tenant)
        return await asyncio.to_thread(_usage_response, by, sums)

    async def CreateKey(self, request: pb.CreateKeyRequest, rpc: Rpc) -> pb.CreateKeyResponse:
        key, secret = await self.controls.create_key(
            request.tenant, request.name, _seconds(request, "lifetime"), request.limits, rpc.peer
        )
        return pb.CreateKeyResponse(key=_key(key), secret=secret)

    async def ListKeys(self, request: pb.ListKeysRequest, _: Rpc) -> pb.ListKeysResponse:
        configured = [
            pb.Key(id=each.key_id, tenant=each.name, state="configured")
            for each in self.permits.tenants.configured_keys()
            if request.tenant in ("", each.name)
        ]
        return pb.ListKeysResponse(
            keys=[*configured, *map(_key, await self.controls.keys(request.tenant))]
        )

    async def RevokeKey(self, request: pb.RevokeKeyRequest, rpc: Rpc) -> pb.RevokeKeyResponse:
        delay_s = _seconds(request, "delay") or 0.0
        key = await self.controls.revoke_key(request.id, delay_s, rpc.peer)
        return pb.RevokeKeyResponse(key=_key(key))

    async def ListBackends(
        self, request: pb.ListBackendsRequest, _: Rpc
    ) -> pb.ListBackendsResponse:
        return pb.ListBackendsResponse(backends=_statuses(self.controls.backends(request.name)))

    async def DrainBackend(
        self, request: pb.DrainBackendRequest, rpc: Rpc
    ) -> pb.DrainBackendResponse:
        backends = await self.controls.drain(request.name, rpc.peer)
        return pb.DrainBackendResponse(backends=_statuses(backends))

    async def ResumeBackend(
        self, request: pb.ResumeBackendRequest, rpc: Rpc
    ) -> pb.ResumeBackendResponse:
        backends = await self.controls.resume(request.name, rpc.peer)
        return pb.ResumeBackendResponse(backends=_statuses(backends))

    async def GetRequestReports(
        self, request: pb.GetRequestReportsRequest, _: Rpc
    ) -> pb.GetRequestReportsResponse:
        found = await self.recent.find(request.request_id)
        return pb.GetRequestReportsResponse(reports=map(_report, found))


def _seconds(message: Any, field: str) -> float | None:
    """Reads a timestamp or a duration, if it is set."""
    if not message.HasField(field):
        return None
    given = getattr(message, field)
    return float(min(_MAX_SECONDS, max(-_MAX_SECONDS, given.seconds + given.nanos / 1e9)))


def _timestamp(unix_time: float | None) -> Timestamp | None:
    return Timestamp(seconds=int(unix_time), nanos=int(unix_time % 1 * 1e9)) if unix_time else None


def _usage_response(
    by: Sequence[str], sums: Mapping[tuple[str, ...], Amounts]
) -> pb.GetUsageResponse:
    response = pb.GetUsageResponse()
    for values, (*counts, dollars, hardware_dollars) in sums.items():
        row = response.rows.add(dollars=dollars, hardware_dollars=hardware_dollars)
        for name, count in zip(SUMS, counts, strict=False):
            setattr(row, name, int(count))
        row.group.update(zip(by, values, strict=True))
    return response


def _key(key: KeyRow) -> pb.Key:
    has_expired = key.ends_at is not None and key.ends_at <= time.time()
    return pb.Key(
        id=key.id,
        tenant=key.tenant,
        name=key.name,
        state="revoked" if key.revoked else "expired" if has_expired else "active",
        create_time=_timestamp(key.created_at),
        end_time=_timestamp(key.ends_at),
        limits=msgspec.json.decode(key.limits or "{}"),
    )


def _statuses(backends: Iterable[BackendStanding]) -> list[pb.BackendStatus]:
    return [pb.BackendStatus(**each._asdict()) for each in backends]


def _report(report: RequestReport) -> pb.RequestReport:
    fields = _proto_fields(msgspec.to_builtins(report))
    for name in ("attempts", "other_backends"):
        fields[name] = map(_proto_fields, fields[name])
    return pb.RequestReport(arrival_time=_timestamp(fields.pop("arrived_at")), **fields)


def _proto_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Gives a report's seconds and dollars the names and types that the protos use."""
    for name, proto_name in _DURATIONS.items():
        if (seconds := fields.pop(name, None)) is not None:
            fields[proto_name] = timedelta(seconds=seconds) if seconds < _MAX_SECONDS else None
    if "dollars" in fields:
        fields["cost_dollars"] = fields.pop("dollars")
    return fields
