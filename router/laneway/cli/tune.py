"""Submits a fine-tuning job, shows its progress and loss, and says how its model is served."""

import time
from pathlib import Path

import typer

from laneway.cli.batch import seekable
from laneway.cli.connect import connected
from laneway.cli.options import as_text
from laneway.cli.progress import progress_bar, reconnecting, state_of, terminal
from laneway.cli.text import one_line
from laneway.client import Client, JobSpec
from laneway.core.durations import rough_duration
from laneway.core.errors import SetupError
from laneway.v1.jobs_pb2 import JOB_STATE_COMPLETED, Job, TuningProgress

LOADING_S = 60.0


def run_tune(address: str, file: Path, spec: JobSpec) -> None:
    spec.file_name = as_text(file.name)
    with connected(address) as client:
        with seekable(file) as source, terminal.status(f"Sending {file}"):
            job = client.create_job(source, spec)
        terminal.print(f"Job {job.id}")
        try:
            follow_tuning(client, job.id)
        except KeyboardInterrupt:
            terminal.print(f"The job goes on. Follow it with: laneway jobs attach {job.id}")
            raise typer.Exit(130) from None


def follow_tuning(client: Client, job_id: str) -> None:
    """Follows a job to its end. The model's name alone goes to standard output."""
    job = _watch(client, job_id)
    if job.state != JOB_STATE_COMPLETED:
        cause = one_line(job.error.message) or f"the job is {state_of(job)}"
        raise SetupError(f"{one_line(job.file_name)}: {cause}")
    seconds = job.end_time.seconds - job.create_time.seconds
    terminal.print(f"Completed in {rough_duration(seconds)}. Loss {describe_loss(job.tuning)}.")
    if cut := job.tuning.truncated_examples:
        terminal.print(
            f"{cut:,} of {job.tuning.examples:,} examples were too long, and their ends were not "
            "trained on. To train on them whole, raise --max-example-tokens."
        )
    give_up_at = time.monotonic() + LOADING_S
    while not (job.tuning.served_by or job.tuning.serving_problem or time.monotonic() > give_up_at):
        time.sleep(0.5)
        job = client.get_job(job_id)
    tuning = job.tuning
    terminal.print(f"The adapter is in {tuning.adapter_path}")
    terminal.print(f"It is served by {', '.join(tuning.served_by) or 'no backend yet'}.")
    if tuning.serving_problem:
        terminal.print(f"  {one_line(tuning.serving_problem)}")
    typer.echo(tuning.model)


def describe_loss(tuning: TuningProgress) -> str:
    if not tuning.HasField("loss_before"):
        return ""
    after = f" and {tuning.loss_after:.3f} after" if tuning.HasField("loss_after") else ""
    held_out = tuning.held_out_examples
    where = f"{held_out:,} held-out examples" if held_out else "the examples that it trains on"
    return f"{tuning.loss_before:.3f} before{after}, on {where}"


def _watch(client: Client, job_id: str) -> Job:
    doing = ""
    with progress_bar() as bar:
        for job in reconnecting(lambda _: client.watch_job(job_id)):
            if job.HasField("end_time"):
                continue
            tuning, before = job.tuning, doing
            doing = one_line(tuning.activity) or state_of(job)
            bar.move(doing, tuning.step, tuning.total_steps)
            figures = [f"loss {tuning.loss:.3f}"] if tuning.HasField("loss") else []
            figures += [f"{rough_duration(bar.left_s)} left"] if bar.left_s else []
            steps = (
                f", step {tuning.step:,} of {tuning.total_steps:,}" if tuning.total_steps else ""
            )
            bar.show(doing + steps, figures, force=doing != before)
    return job
