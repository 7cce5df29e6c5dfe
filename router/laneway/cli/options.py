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
    str, typer.Option(callback=as_text, help="Needed only if the gateway has several.")
]
LatencyClass = Annotated[str, typer.Option("--class", callback=as_text, help="The latency class.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, max=2**31 - 1)]
Address = Annotated[
    str, typer.Option(metavar="HOST:PORT", envvar="LANEWAY_ADDRESS", help="The gRPC server.")
]
Traces = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE|NAME",
        help="Azure CSV, Mooncake JSONL or a request log; or steady, bursty (the default), "
        "agents or coding-agents. Repeat it to play several at once.",
    ),
]
Start = Annotated[float, typer.Option(min=0, help="Seconds of each file to skip.")]
Seconds = Annotated[float, typer.Option(min=1, max=86_400, help="How long to play.")]
Speed = Annotated[float, typer.Option(min=0.001, max=1000, help="Multiplies the rate of arrivals.")]
Devices = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Speeds and sizes of the modelled devices.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a PNG, SVG or PDF.")]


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
