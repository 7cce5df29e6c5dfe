"""Translates the messages of `laneway.v1.JobService`."""

from laneway.jobs.job import ADAPTER_FOLDER, BatchSpec, Job, Result, Stage, State, TuningSpec
from laneway.jobs.order import Order, batch_spec, build_order, tuning_spec
from laneway.jobs.service import Account
from laneway.servers.grpc.requests import read_struct, seconds_of
from laneway.v1 import jobs_pb2 as pb

_DOING = {
    Stage.WAITING: "waiting for a trainer",
    Stage.DRAINING: "making room on the GPUs",
    Stage.STARTING: "starting on the trainer",
    Stage.TRAINING: "training",
}


def read_order(spec: pb.JobSpec) -> Order:
    return build_order(
        _tuning_spec(spec.tuning) if spec.HasField("tuning") else _batch_spec(spec.batch),
        seconds_of(spec.completion_window) if spec.HasField("completion_window") else None,
        dict(spec.metadata),
        spec.idempotency_key,
    )


def _batch_spec(batch: pb.BatchSpec) -> BatchSpec:
    parameters = read_struct(batch.parameters, "parameters")
    return batch_spec(
        batch.endpoint,
        parameters | ({"model": batch.model} if batch.model else {}),
        batch.prompt_column,
        batch.id_column,
        batch.requests_per_second if batch.HasField("requests_per_second") else None,
    )


def _tuning_spec(spec: pb.TuningSpec) -> TuningSpec:
    return tuning_spec(spec.model, spec.name, {key.name: value for key, value in spec.ListFields()})


def job_message(job: Job, account: Account) -> pb.Job:
    message = pb.Job(
        id=job.id,
        state=pb.JobState.Value(f"JOB_STATE_{job.state.name}"),
        error=pb.JobError(message=job.problem, line=job.problem_line) if job.problem else None,
        file_name=job.file_name,
        metadata=job.metadata,
    )
    for stamp, at in (
        (message.create_time, job.created_at),
        (message.start_time, job.started_at),
        (message.end_time, job.ended_at),
        (message.expire_time, job.deadline),
    ):
        if at:
            stamp.FromMicroseconds(round(at * 1e6))
    if not job.is_batch:
        message.tuning.CopyFrom(_tuning_progress(job, account))
        return message
    batch = message.batch
    batch.total, batch.succeeded, batch.failed = job.total, job.succeeded, job.failed
    batch.cost_dollars = job.cost_dollars
    for name in ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"):
        setattr(batch.usage, name, getattr(job, name))
    return message


def _tuning_progress(job: Job, account: Account) -> pb.TuningProgress:
    tuning, report, (served_by, problem) = job.tuning, job.tuning.report, account.serving(job)
    is_done = job.state is State.COMPLETED
    return pb.TuningProgress(
        model=job.tuned_model or "",
        examples=job.total,
        held_out_examples=report.held_out,
        truncated_examples=report.truncated,
        activity=tuning.note or (_DOING[tuning.stage] if job.state is State.RUNNING else ""),
        trainer=tuning.trainer,
        step=report.step,
        total_steps=report.steps,
        loss=report.loss,
        loss_before=report.loss_before,
        loss_after=report.loss_after,
        adapter_path=f"{job.folder}/{ADAPTER_FOLDER}" if is_done else "",
        served_by=served_by,
        serving_problem=problem,
    )


def result_message(result: Result) -> pb.BatchResult:
    return pb.BatchResult(
        custom_id=result.custom_id,
        line=result.line,
        succeeded=result.succeeded,
        backend=result.backend,
        output_json=result.json.decode(),
    )
