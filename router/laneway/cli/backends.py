"""Lists, drains and resumes backends."""

import time

import typer

from laneway.cli.connect import call_admin
from laneway.cli.reports import print_json
from laneway.cli.text import one_line, print_table
from laneway.core.errors import SetupError
from laneway.v1 import admin_pb2 as pb

POLL_S = 0.25

_FIELDS = ("name", "hardware", "state", "open_sequences", "reason")


def show(address: str, as_json: bool) -> None:
    backends = call_admin(address, "ListBackends", pb.ListBackendsRequest()).backends
    rows = [{name: getattr(each, name) for name in _FIELDS} for each in backends]
    if as_json:
        print_json(rows)
    else:
        cells = [list(map(str, row.values())) for row in rows]
        print_table(_FIELDS, cells, "There are no backends.", ["open_sequences"])


def drain(address: str, name: str, wait: bool) -> None:
    backends = call_admin(address, "DrainBackend", pb.DrainBackendRequest(name=name)).backends
    told = None
    while any(each.state != "drained" for each in backends):
        if any(each.state not in ("drained", "draining") for each in backends):
            raise SetupError(f"{name} has been resumed")
        count = sum(each.open_sequences for each in backends)
        reason = next(
            (f" It is not known to be empty: {b.reason}." for b in backends if b.reason), ""
        )
        if told != (progress := f"{name} is draining. Open sequences: {count}.{reason}"):
            typer.echo(told := progress)
        if not wait:
            return
        time.sleep(POLL_S)
        backends = call_admin(address, "ListBackends", pb.ListBackendsRequest(name=name)).backends
    typer.echo(f"{name} is drained, and empty.")


def resume(address: str, name: str) -> None:
    backends = call_admin(address, "ResumeBackend", pb.ResumeBackendRequest(name=name)).backends
    for each in backends:
        typer.echo(
            one_line(f"{each.name} is {each.state}{f': {each.reason}' if each.reason else ''}.")
        )
