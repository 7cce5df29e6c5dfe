"""The commands that back up and restore the state. They use the database, and not a gateway."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laneway.core.errors import SetupError

if TYPE_CHECKING:
    from laneway.state.restore import Restored

MAX_NAMES_SHOWN = 20

_File = Annotated[Path, typer.Argument(metavar="FILE")]
_Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this configuration's `state`.")
]
_State = Annotated[
    str | None,
    typer.Option(metavar="FOLDER|URL", help="The state to use, by default ./laneway-state."),
]


def backup(file: _File, config: _Config = None, state: _State = None) -> None:
    """Back up the state (jobs, keys and usage) to one file. The gateway may be running."""
    from laneway.state.backup import back_up

    _clean_up_when_stopped()
    back_up(state := _chosen_state(config, state), file)
    typer.echo(f"Backed up {_shown(state)} to {file} ({file.stat().st_size / 1e6:,.1f} MB).")


def restore(
    file: _File,
    config: _Config = None,
    state: _State = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a state that is damaged or not empty.")
    ] = False,
) -> None:
    """Restore a backup into SQLite or PostgreSQL. Stop the gateway first."""
    from laneway.cli.text import one_line
    from laneway.state.restore import restore as restore_state

    _clean_up_when_stopped()
    restored = restore_state(state := _chosen_state(config, state), file, force)
    typer.echo(f"Restored {file} into {_shown(state)}.")
    for line in _report(restored):
        typer.echo(one_line(line))


def _clean_up_when_stopped() -> None:
    """Has SIGTERM unwind the command as Ctrl-C does, so that no scratch file is left."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _chosen_state(config: Path | None, state: str | None) -> str:
    from laneway.config.loading import load_config
    from laneway.config.schema import Config
    from laneway.config.storage import check_state

    if config and state is not None:
        raise SetupError("give --config or --state, and not both")
    if state is None:
        return load_config(config).state if config else str(Config.model_fields["state"].default)
    try:
        state = check_state(state)
    except ValueError as error:
        raise SetupError(f"--state: {error}") from None
    if "://" not in state and Path(state).expanduser().is_file():
        raise SetupError(f"--state: {state} is a file; give the folder that has laneway.db")
    return state


def _shown(state: str) -> str:
    """Returns the state's folder, or its URL without any password."""
    from sqlalchemy import make_url

    from laneway.state.engines import sqlite_file

    file = sqlite_file(state)
    return str(file.parent if file else make_url(state).set(query={}))


def _report(restored: "Restored") -> Iterator[str]:
    carried = restored.carried
    yield (
        f"Files: {restored.files:,}. Jobs: {restored.jobs:,}. Stored responses: "
        f"{restored.responses:,}. Active issued keys: {len(restored.active_keys):,}."
    )
    yield "Files, jobs, responses and usage are as in the backup, so any deleted since are back."
    if restored.unfinished_jobs:
        yield f"Unfinished jobs, which go on from where the backup was: {restored.unfinished_jobs}."
    yield from _listed("Keys revoked since the backup, which stay revoked", carried.ended_keys)
    yield from _listed("Keys issued since the backup, which no longer work", carried.lost_keys)
    yield from _listed(
        "Jobs cancelled since the backup, which stay cancelled", carried.cancelled_jobs
    )
    yield from _listed(
        "Tenants removed since the backup, which stay removed", carried.removed_tenants
    )
    yield from _listed("Drained backends", restored.drains)
    if carried.is_complete:
        yield "Spending that the replaced state recorded still counts against budgets."
    else:
        yield (
            "No earlier state could be read here, so any spending, drains and revocations that "
            "came after the backup are not included."
        )
    known = carried.known_keys if carried.is_complete else set()
    keys = [f"{name} ({tenant})" for name, tenant in restored.active_keys if name not in known]
    yield from _listed("These keys work; revoke again any that were revoked since", keys)
    if restored.set_aside:
        yield f"The damaged files are in {restored.set_aside}, which you may delete."


def _listed(heading: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        more = f", and {len(names) - MAX_NAMES_SHOWN:,} more" if names[MAX_NAMES_SHOWN:] else ""
        yield f"{heading}: {', '.join(names[:MAX_NAMES_SHOWN])}{more}."
