"""Submits a batch job or attaches to one, follows it, and writes its results in order."""

import hashlib
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from laneway.cli.connect import connected
from laneway.cli.options import as_text
from laneway.cli.progress import progress_bar, reconnecting, state_of, terminal
from laneway.cli.recordings import packed
from laneway.cli.result_file import result_writer
from laneway.cli.text import dollars, one_line
from laneway.client import Client, JobSpec, LanewayError
from laneway.core.durations import rough_duration
from laneway.core.errors import SetupError
from laneway.v1.jobs_pb2 import JOB_STATE_COMPLETED, JOB_STATE_FAILED, Job

ERRORS_SHOWN = 3
SOME_FAILED, STOPPED = 3, 4


def run_batch(address: str, file: Path, out: Path, spec: JobSpec, overwrite: bool) -> None:
    """Submits the file as a job, or attaches to its job, and writes the results.

    `OUT.job` holds the job's idempotency key, from before it is submitted until OUT is whole.
    """
    check_writable(out)
    if out.exists() and file.exists() and out.samefile(file):
        raise SetupError(f"{out} is the input; choose another file for the results")
    marker = out.with_name(f"{out.name}.job")
    if out.exists() and not (overwrite or marker.exists()):
        raise SetupError(f"{out} exists; to run a new job and replace it, add --overwrite")
    spec.file_name = as_text(f"{file.resolve().name}/" if file.is_dir() else file.name)
    with connected(address) as client:
        with packed(file, spec.batch.endpoint) if file.is_dir() else seekable(file) as source:
            spec.idempotency_key, is_new = _key(marker, source, spec)
            try:
                with terminal.status(f"Sending {file}" if is_new else "Finding the job"):
                    job = client.create_job(source, spec)
            except LanewayError as error:
                if is_new and error.reason not in ("", "UNAVAILABLE"):  # No job was created.
                    marker.unlink()
                raise
        terminal.print(f"{'Job' if is_new else 'Attached to job'} {job.id}")
        try:
            follow_batch(client, job.id, out, on_end=lambda: marker.unlink(missing_ok=True))
        except KeyboardInterrupt:
            terminal.print(
                "The job goes on. Run the same command to attach again, "
                f"or stop it with: laneway jobs cancel {job.id}"
            )
            raise typer.Exit(130) from None


def follow_batch(
    client: Client, job_id: str, out: Path, on_end: Callable[[], None] = lambda: None
) -> None:
    job = _watch(client, job_id)
    if job.state == JOB_STATE_FAILED:
        on_end()
        raise SetupError(f"{one_line(job.file_name)}: {one_line(job.error.message)}")
    errors = _download(client, job, out)
    on_end()
    batch, seconds = job.batch, job.end_time.seconds - job.create_time.seconds
    terminal.print(
        f"{state_of(job).capitalize()} in {rough_duration(seconds)}: {batch.succeeded:,} answered, "
        f"{batch.failed:,} failed, {batch.usage.prompt_tokens + batch.usage.completion_tokens:,} "
        f"tokens, {dollars(batch.cost_dollars)}. Results are in {out}"
    )
    for message in errors:
        terminal.print(f"  {one_line(message)}")
    if batch.failed or job.state != JOB_STATE_COMPLETED:
        raise typer.Exit(SOME_FAILED if job.state == JOB_STATE_COMPLETED else STOPPED)


def check_writable(out: Path) -> None:
    """Refuses an output path that cannot be written, before any work is done."""
    if out.exists() and not out.is_file():
        raise SetupError(f"{out} is not a plain file")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise SetupError(f"cannot write in the folder {out.parent}")


@contextmanager
def seekable(file: Path) -> Iterator[Path]:
    """Yields the file, or a copy if it is a pipe, which has no size and can be read only once."""
    if stat.S_ISREG(file.stat().st_mode):
        yield file
        return
    with file.open("rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield Path(copy.name)


def _key(marker: Path, source: Path, spec: JobSpec) -> tuple[str, bool]:
    with source.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256")
    digest.update(spec.SerializeToString(deterministic=True))
    fingerprint = digest.hexdigest()[:32]
    if marker.exists() and (key := marker.read_text(errors="replace").strip()):
        if not key.startswith(fingerprint):
            raise SetupError(
                f"{marker} belongs to an unfinished job with another file or other options. "
                "`laneway jobs` lists it. To start a new job, delete that marker file"
            )
        return key, False
    key = f"{fingerprint}-{secrets.token_hex(8)}"
    with open(marker, "w", opener=_private) as file:
        print(key, file=file)
    return key, True


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _watch(client: Client, job_id: str) -> Job:
    with progress_bar() as bar:
        for job in reconnecting(lambda _: client.watch_job(job_id)):
            batch, done = job.batch, job.batch.succeeded + job.batch.failed
            bar.move(state_of(job), done, batch.total)
            figures = [f"{batch.failed:,} failed"] if batch.failed else []
            if bar.per_second and bar.left_s is not None:
                figures += [f"{bar.per_second:,.1f}/s", f"{rough_duration(bar.left_s)} left"]
            figures.append(dollars(batch.cost_dollars))
            bar.show(f"{state_of(job)}: {done:,} of {batch.total:,}", figures)
    return job


def _download(client: Client, job: Job, out: Path) -> list[str]:
    """Writes the results, and returns the first few errors.

    OUT is replaced only once the download is complete. Only its owner can read a new file.
    """
    errors: list[str] = []
    part = out.resolve().with_name(f"{out.name}.part")
    try:
        part.unlink(missing_ok=True)
        with open(part, "x", encoding="utf-8", newline="\n", opener=_private) as file:
            write = result_writer(file, out.suffix)
            for result in reconnecting(lambda had: client.read_results(job.id, skip=had)):
                write(result.output_json)
                if not result.succeeded and len(errors) < ERRORS_SHOWN:
                    errors.append(json.loads(result.output_json)["error"]["message"])
            file.flush()
            os.fsync(file.fileno())
        if out.exists():  # Keep any permissions that the user has set.
            shutil.copymode(out, part)
        part.replace(out.resolve())
    finally:
        part.unlink(missing_ok=True)
    return errors
