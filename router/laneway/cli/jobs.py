"""Lists jobs, and shows one."""

from collections.abc import Iterable

import typer

from laneway.cli.progress import state_of
from laneway.cli.text import dollars, local_time, one_line, print_table
from laneway.cli.tune import describe_loss
from laneway.v1.jobs_pb2 import BatchProgress, Job, TuningProgress


def print_jobs(jobs: Iterable[Job]) -> None:
    rows = []
    for job in jobs:
        batch = job.batch
        done = f"{batch.succeeded + batch.failed:,}/{batch.total:,}"
        counts = done, f"{batch.failed:,}", dollars(batch.cost_dollars)
        if job.HasField("tuning"):
            counts = f"{job.tuning.step:,}/{job.tuning.total_steps:,}", "", ""
        rows.append((job.id, state_of(job), *counts, local_time(job.create_time), job.file_name))
    print_table(
        ("id", "state", "done", "failed", "cost", "created", "file"), rows, "There are no jobs."
    )


def print_job(job: Job) -> None:
    fields = {
        "id": job.id,
        "state": state_of(job),
        "error": job.error.message,
        "file": job.file_name,
        **(_of_tuning(job.tuning) if job.HasField("tuning") else _of_batch(job.batch)),
        "created": local_time(job.create_time),
        "started": local_time(job.start_time),
        "ended": local_time(job.end_time),
        "deadline": local_time(job.expire_time),
        "metadata": ", ".join(f"{key}={value}" for key, value in sorted(job.metadata.items())),
    }
    for name, value in fields.items():
        if value:
            typer.echo(f"{name:<9}{one_line(value)}")


def _of_batch(batch: BatchProgress) -> dict[str, str]:
    return {
        "lines": f"{batch.succeeded:,} answered and {batch.failed:,} failed, of {batch.total:,}",
        "tokens": f"{batch.usage.prompt_tokens:,} in and {batch.usage.completion_tokens:,} out",
        "cost": f"${batch.cost_dollars:,.4f}",
    }


def _of_tuning(tuning: TuningProgress) -> dict[str, str]:
    return {
        "model": tuning.model,
        "examples": f"{tuning.examples:,}, of which {tuning.truncated_examples:,} are cut short",
        "activity": tuning.activity,
        "trainer": tuning.trainer,
        "steps": f"{tuning.step:,} of {tuning.total_steps:,}" if tuning.total_steps else "",
        "loss": describe_loss(tuning),
        "adapter": tuning.adapter_path,
        "backends": ", ".join(tuning.served_by),
        "unserved": tuning.serving_problem,
    }
