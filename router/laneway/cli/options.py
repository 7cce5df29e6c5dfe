"""The flags that several commands share, and how any of them reports an error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from laneway.core.errors import SetupError
from laneway.core.text import decode_text

DEFAULT_ADDRESS = "127.0.0.1:50051"


def as_text(argument: str) -> str:
    """Replaces the bytes of an argument that are not UTF-8, which protobuf would refuse."""
    return argument.encode(errors="replace").decode()


def read_stdin() -> str:
    return decode_text(sys.stdin.buffer.read(), "replace")


Model = Annotated[
    str,
    typer.Option(callback=as_text, help="The model. By default, the gateway's only model."),
]
LatencyClass = Annotated[str, typer.Option("--class", callback=as_text, help="The latency class.")]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, max=2**31 - 1, help="The most tokens in a reply.")
]
Address = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", envvar="LANEWAY_ADDRESS", help="The gateway's gRPC address."),
]
Traces = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE|NAME",
        help="A trace file (Azure CSV, Mooncake JSONL or a request log), or generated traffic: "
        "steady, bursty (the default), agents or coding-agents. Repeat the option to mix traces.",
    ),
]
Start = Annotated[float, typer.Option(min=0, help="The seconds to skip in each trace file.")]
Seconds = Annotated[float, typer.Option(min=1, max=86_400, help="The duration to simulate.")]
Speed = Annotated[float, typer.Option(min=0.001, max=1000, help="A factor on the request rate.")]
Seed = Annotated[int, typer.Option(help="The random seed.")]
Devices = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A YAML file of device speeds and sizes.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Save a PNG, SVG or PDF plot.")]


@contextmanager
def plain_errors(also: type[Exception] = SetupError) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (SetupError, OSError, also) as error:
        text = str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}"
        for line in text.splitlines():
            typer.echo(f"error: {line}", err=True)
        raise typer.Exit(1) from None
