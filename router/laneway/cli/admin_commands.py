"""The flags of the admin's commands. Each needs the admin key in LANEWAY_API_KEY."""

from typing import Annotated

import typer

from laneway.cli.options import DEFAULT_ADDRESS, Address, AsJson, as_text

keys = typer.Typer(help="Issue, list and revoke tenants' keys.", no_args_is_help=True)
backends = typer.Typer(help="List, drain and resume backends.", no_args_is_help=True)

_Backend = Annotated[
    str, typer.Argument(metavar="NAME", callback=as_text, help="The name of a backend or a pool.")
]


def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Group by any of tenant (the default), key, user, model, backend, class, hour, "
            "day and month.",
        ),
    ] = None,
    since: Annotated[
        str, typer.Option(help="The start: a date, a UTC time, or an age. By default, 30d.")
    ] = "",
    until: Annotated[str, typer.Option(help="The end, not included. The default is now.")] = "",
    address: Address = DEFAULT_ADDRESS,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, not a table.")] = False,
) -> None:
    """Show requests, tokens and dollars. A tenant's key shows only that tenant's usage."""
    from laneway.cli.usage import show_usage

    if as_json and as_csv:
        raise typer.BadParameter("choose one of --json and --csv")
    names = as_text(" ".join(by or ["tenant"])).lower().replace(",", " ").split()
    show_usage(address, names, since, until, "json" if as_json else "csv" if as_csv else "")


def why(
    request_id: Annotated[str, typer.Argument(callback=as_text, help="The x-request-id header.")],
    address: Address = DEFAULT_ADDRESS,
    as_json: AsJson = False,
) -> None:
    """Show how a recent request was routed, and why."""
    from laneway.cli.why import show_why

    show_why(address, request_id.strip(), as_json)


@keys.command("create")
def create_key(
    tenant: Annotated[str, typer.Option(metavar="NAME", callback=as_text)],
    name: Annotated[str, typer.Option(callback=as_text, help="A note on the key's purpose.")] = "",
    expires_in: Annotated[
        str, typer.Option(metavar="DURATION", help="The key's lifetime, such as 90d.")
    ] = "",
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=AMOUNT", help="A limit on this key, such as dollars_per_month=50."
        ),
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    as_json: AsJson = False,
) -> None:
    """Issue a key for a tenant. The key is shown only once."""
    from laneway.cli import keys

    keys.create(address, tenant, name, expires_in, list(map(as_text, limit or ())), as_json)


@keys.command("list")
def list_keys(
    tenant: Annotated[str, typer.Option(metavar="NAME", callback=as_text)] = "",
    address: Address = DEFAULT_ADDRESS,
    as_json: AsJson = False,
) -> None:
    """List keys, with their ids, tenants and limits."""
    from laneway.cli import keys

    keys.show(address, tenant, as_json)


@keys.command("revoke")
def revoke_key(
    key_id: Annotated[str, typer.Argument(metavar="ID", callback=as_text)],
    after: Annotated[
        str, typer.Option(metavar="DURATION", help="Let the key work for this much longer.")
    ] = "",
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Revoke a key. Calls that are already running continue."""
    from laneway.cli import keys

    keys.revoke(address, key_id.strip(), after)


@backends.command("list")
def list_backends(address: Address = DEFAULT_ADDRESS, as_json: AsJson = False) -> None:
    """Show each backend's state and open requests."""
    from laneway.cli import backends

    backends.show(address, as_json)


@backends.command()
def drain(
    name: _Backend,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for its requests to end.")] = False,
    address: Address = DEFAULT_ADDRESS,
) -> None:
    """Stop sending new requests to a backend. Its running requests will finish."""
    from laneway.cli import backends

    backends.drain(address, name, wait)


@backends.command()
def resume(name: _Backend, address: Address = DEFAULT_ADDRESS) -> None:
    """Start sending requests to a drained backend again."""
    from laneway.cli import backends

    backends.resume(address, name)
