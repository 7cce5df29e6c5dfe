"""The flags of `laneway batch`, `laneway tune` and `laneway jobs`."""

from contextlib import AbstractContextManager
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from laneway.cli.options import DEFAULT_ADDRESS, Address, MaxTokens, Model, as_text
from laneway.core.durations import parse_duration
from laneway.core.errors import SetupError

if TYPE_CHECKING:
    from laneway.client import Client, JobSpec

_OUT = typer.Option("--out", "-o", metavar="OUT", help="The file for the results.")
JobId = Annotated[str, typer.Argument(metavar="ID", callback=as_text)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")]
# `--address` may come before or after the subcommand.
OwnAddress = Annotated[str | None, typer.Option("--address", metavar="HOST:PORT")]

jobs = typer.Typer(help="List jobs; or show, attach to, cancel or delete one.")


def _window(text: str) -> timedelta:
    try:
        return timedelta(seconds=min(parse_duration(text), 1e9))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _number(default: str, help_text: str) -> Any:
    """Declares an option that fits 32 bits. The gateway checks its true bounds."""

    def fits(number: int | None) -> int | None:
        if number is not None and abs(number) >= 2**31:
            raise typer.BadParameter("the number is too large")
        return number

    return typer.Option(callback=fits, show_default=default, metavar="N", help=help_text)


Window = Annotated[
    timedelta | None,
    typer.Option(parser=_window, metavar="TIME", help="The job's time limit, by default 24h."),
]


def batch(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="JSON Lines, a JSON array, CSV, text, or a folder of recordings."
        ),
    ],
    out: Annotated[Path, _OUT],
    address: Address = DEFAULT_ADDRESS,
    model: Annotated[str, typer.Option(callback=as_text, help="The model for all lines.")] = "",
    max_tokens: MaxTokens = None,
    temperature: Annotated[float | None, typer.Option(help="The sampling temperature.")] = None,
    endpoint: Annotated[
        Literal["chat", "completions", "embeddings", "responses", "transcriptions", "translations"]
        | None,
        typer.Option(help="By default, prompts are for chat, and recordings for transcriptions."),
    ] = None,
    language: Annotated[
        str, typer.Option(callback=as_text, help="The language of the recordings, such as en.")
    ] = "",
    response_format: Annotated[
        Literal["json", "verbose_json", "srt", "vtt"] | None,
        typer.Option(help="The form of each recording's transcript."),
    ] = None,
    column: Annotated[
        str, typer.Option(callback=as_text, help="The prompts' column, by default `prompt`.")
    ] = "",
    id_column: Annotated[
        str, typer.Option(callback=as_text, help="The ids' column, by default `id`.")
    ] = "",
    overwrite: Overwrite = False,
    rate: Annotated[float | None, typer.Option(help="The most lines to start per second.")] = None,
    window: Window = None,
) -> None:
    """Run a file of prompts or a folder of recordings as a job.

    The results are written in order. If you interrupt the command, the job continues. Run the same
    command to attach to it again.
    """
    from laneway.cli.batch import run_batch
    from laneway.client import BatchSpec, JobSpec

    path: str = "chat/completions" if endpoint == "chat" else endpoint or ""
    is_for_audio = path in ("transcriptions", "translations")
    if file.is_dir():
        if (path and not is_for_audio) or max_tokens or column or id_column:
            raise typer.BadParameter("a folder is for recordings, and that option is for prompts")
        path = f"audio/{path or 'transcriptions'}"
    elif file.exists() and (is_for_audio or language or response_format):
        raise typer.BadParameter("that option is for a folder of recordings")
    own = BatchSpec(
        model=model,
        endpoint=path,
        prompt_column=column,
        id_column=id_column,
        requests_per_second=rate,
    )
    given = {"max_tokens": max_tokens, "temperature": temperature}
    for name, value in (
        given | {"language": language or None, "response_format": response_format}
    ).items():
        if value is not None:
            own.parameters[name] = value
    run_batch(address, file, out, _within(window, JobSpec(batch=own)), overwrite)


def tune(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Conversations, in JSON Lines.")],
    address: Address = DEFAULT_ADDRESS,
    model: Model = "",
    name: Annotated[
        str, typer.Option(callback=as_text, help="The new model is ft:MODEL:NAME.")
    ] = "",
    epochs: Annotated[int | None, _number("3", "The number of passes over the examples.")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(show_default="0.0002", help="The learning rate.")
    ] = None,
    batch_size: Annotated[int | None, _number("8", "The number of examples per step.")] = None,
    rank: Annotated[int | None, _number("16", "The rank of the LoRA adapter.")] = None,
    max_example_tokens: Annotated[int | None, _number("2048", "Longer examples are cut.")] = None,
    seed: Annotated[int | None, _number("0", "The random seed.")] = None,
    window: Window = None,
) -> None:
    """Fine-tune a model on a file of examples. The new model's name is printed."""
    from laneway.cli.tune import run_tune
    from laneway.client import JobSpec, TuningSpec

    own = TuningSpec(
        model=model,
        name=name,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        rank=rank,
        max_example_tokens=max_example_tokens,
        seed=seed,
    )
    run_tune(address, file, _within(window, JobSpec(tuning=own)))


@jobs.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    address: Address = DEFAULT_ADDRESS,
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest to list.")] = 20,
) -> None:
    from laneway.cli.jobs import print_jobs

    context.obj = address
    if not context.invoked_subcommand:
        with _client(context, None) as client:
            print_jobs(islice(client.list_jobs(), limit))


@jobs.command()
def show(context: typer.Context, job_id: JobId, address: OwnAddress = None) -> None:
    """Show a job's state and progress."""
    from laneway.cli.jobs import print_job

    with _client(context, address) as client:
        print_job(client.get_job(job_id))


@jobs.command()
def attach(
    context: typer.Context,
    job_id: JobId,
    out: Annotated[Path | None, _OUT] = None,
    address: OwnAddress = None,
    overwrite: Overwrite = False,
) -> None:
    """Follow a job to its end, and write a batch job's results."""
    from laneway.cli.batch import check_writable, follow_batch
    from laneway.cli.tune import follow_tuning

    with _client(context, address) as client:
        if client.get_job(job_id).HasField("tuning"):
            follow_tuning(client, job_id)
        elif out:
            check_writable(out)
            if out.exists() and not overwrite:
                raise SetupError(f"{out} exists; to replace it, add --overwrite")
            follow_batch(client, job_id, out)
        else:
            raise SetupError("name a file for the results, with -o")


@jobs.command()
def cancel(context: typer.Context, job_id: JobId, address: OwnAddress = None) -> None:
    """Stop a job. Its results so far are kept."""
    from laneway.cli.progress import state_of

    with _client(context, address) as client:
        typer.echo(f"{job_id} is {state_of(client.cancel_job(job_id))}")


@jobs.command()
def delete(context: typer.Context, job_id: JobId, address: OwnAddress = None) -> None:
    """Delete a job that has ended, with its results or its model."""
    with _client(context, address) as client:
        client.delete_job(job_id)


def _within(window: timedelta | None, spec: "JobSpec") -> "JobSpec":
    if window is not None:
        spec.completion_window.FromTimedelta(window)
    return spec


def _client(context: typer.Context, address: str | None) -> AbstractContextManager["Client"]:
    from laneway.cli.connect import connected

    return connected(address or context.obj)
