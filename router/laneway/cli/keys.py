"""Issues, lists and revokes keys."""

import typer
from google.protobuf.duration_pb2 import Duration

from laneway.cli.connect import call_admin
from laneway.cli.reports import print_json
from laneway.cli.text import local_time, print_table
from laneway.core.durations import parse_duration
from laneway.core.errors import SetupError
from laneway.v1 import admin_pb2 as pb

_LONGEST_S = 100 * 365 * 86_400


def create(
    address: str, tenant: str, name: str, expires_in: str, limits: list[str], as_json: bool
) -> None:
    request = pb.CreateKeyRequest(
        tenant=tenant, name=name, lifetime=_duration(expires_in), limits=dict(map(_limit, limits))
    )
    made = call_admin(address, "CreateKey", request)
    if as_json:
        print_json(_fields(made.key) | {"key": made.secret})
    else:
        typer.echo(f"Created a key for {tenant}, with the id {made.key.id}.", err=True)
        typer.echo("Its secret is below, and cannot be shown again.", err=True)
        typer.echo(made.secret)


def show(address: str, tenant: str, as_json: bool) -> None:
    keys = call_admin(address, "ListKeys", pb.ListKeysRequest(tenant=tenant)).keys
    if as_json:
        print_json(list(map(_fields, keys)))
    else:
        headings = "id", "tenant", "state", "created", "ends", "limits", "name"
        print_table(headings, list(map(_row, keys)), "There are no keys.")


def revoke(address: str, key_id: str, after: str) -> None:
    key = call_admin(
        address, "RevokeKey", pb.RevokeKeyRequest(id=key_id, delay=_duration(after))
    ).key
    fate = f"expires at {local_time(key.end_time)}" if key.state == "active" else f"is {key.state}"
    typer.echo(f"The key {key.id} of {key.tenant} {fate}.")


def _row(key: pb.Key) -> list[str]:
    times = map(local_time, (key.create_time, key.end_time))
    limits = " ".join(f"{name}={amount:.10g}" for name, amount in sorted(key.limits.items()))
    return [key.id, key.tenant, key.state, *times, limits, key.name]


def _fields(key: pb.Key) -> dict[str, object]:
    times = {"create_time": key.create_time, "end_time": key.end_time}
    return {
        "id": key.id,
        "tenant": key.tenant,
        "name": key.name,
        "state": key.state,
        **{name: at.ToJsonString() if at.seconds else None for name, at in times.items()},
        "limits": dict(key.limits),
    }


def _limit(text: str) -> tuple[str, float]:
    name, _, amount = text.partition("=")
    try:
        return name, float(amount)
    except ValueError:
        raise SetupError(f"{text!r} is not a limit; write it as dollars_per_month=50") from None


def _duration(text: str) -> Duration | None:
    if not text:
        return None
    try:
        seconds, part = divmod(min(_LONGEST_S, parse_duration(text)), 1)
    except ValueError as error:
        raise SetupError(str(error)) from None
    return Duration(seconds=int(seconds), nanos=int(part * 1e9))
