"""A job, its file, its lines and their results, as every part of `jobs` knows them."""

from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES, RERANK, GENERATE = "/v1/responses", "/v1/rerank", "/inference/v1/generate"
BATCH_PREFIX, TUNING_PREFIX = "batch_", "ft_"
#: Where the recipe leaves its work, in a job's folder.
ADAPTER_FOLDER = "adapter"


class State(StrEnum):
    VALIDATING = "validating"
    RUNNING = "running"
    # In these two states, each line that has no result yet is being given an error.
    CANCELLING = "cancelling"
    EXPIRING = "expiring"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class BatchSpec(Struct, frozen=True, kw_only=True, tag="batch"):
    """A batch job's options. They are stored as JSON: add fields with defaults, rename none."""

    #: The endpoint for lines that name none. If this is empty, each line's shape decides.
    endpoint: str = ""
    #: These parameters override those of each line.
    parameters: dict[str, Any] = {}
    #: For lines that name no model.
    default_model: str = ""
    prompt_column: str = ""
    id_column: str = ""
    requests_per_second: float | None = None
    #: Set by the gateway: the budget of the key that made the job, if that key has limits.
    account: str = ""


class TuningSpec(Struct, frozen=True, kw_only=True, tag="tuning"):
    """A fine-tuning job's model and hyperparameters. They are stored as JSON too."""

    #: The public name of the base model.
    model: str
    name: str
    epochs: int
    learning_rate: float
    batch_size: int
    rank: int
    max_example_tokens: int
    seed: int


class Stage(StrEnum):
    WAITING = "waiting"
    DRAINING = "draining"
    STARTING = "starting"
    TRAINING = "training"


class Report(Struct, frozen=True, kw_only=True):
    """What the recipe writes of its progress."""

    step: int = 0
    steps: int = 0
    loss: float | None = None
    loss_before: float | None = None
    loss_after: float | None = None
    held_out: int = 0
    truncated: int = 0
    error: str = ""


class Tuning(Struct, frozen=True, kw_only=True):
    """A fine-tuning job's progress. It is stored as JSON too."""

    stage: Stage = Stage.WAITING
    trainer: str = ""
    #: Each attempt has its own id on the trainer, and resumes from the last checkpoint.
    attempt: int = 1
    is_submitted: bool = False
    #: The reason that the job is waiting, if known.
    note: str = ""
    report: Report = Report()


class Job(Struct, frozen=True, kw_only=True):
    """A batch or fine-tuning job, as it is stored. Times are Unix times."""

    key: int = 0
    id: str
    tenant: str
    spec: BatchSpec | TuningSpec
    metadata: dict[str, str] = {}
    idempotency_key: str | None = None
    file_id: str
    file_name: str
    file_bytes: int
    state: State = State.VALIDATING
    #: The only worker that may run the job, or 0 if any worker may.
    owner: int = 0
    created_at: float
    deadline: float
    started_at: float | None = None
    stopping_at: float | None = None
    ended_at: float | None = None
    #: How long the job and its results are kept after the job ends.
    keep_s: float
    keep_results_s: float
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost_dollars: float = 0.0
    output_bytes: int = 0
    error_bytes: int = 0
    #: Why the job as a whole failed, and on which line of its file if on one.
    problem: str = ""
    problem_line: int = 0
    tuning: Tuning = Tuning()
    #: The public name that a fine-tuning job holds, until it fails, is stopped or is deleted.
    tuned_model: str | None = None
    #: The job's folder on the trainer's shared storage, until the folder is removed.
    folder: str | None = None

    @property
    def batch(self) -> BatchSpec:
        assert isinstance(self.spec, BatchSpec)
        return self.spec

    @property
    def is_batch(self) -> bool:
        return isinstance(self.spec, BatchSpec)

    @property
    def answered(self) -> int:
        return self.succeeded + self.failed

    def result_file_id(self, succeeded: bool) -> str:
        return f"file-{self.id}-{'output' if succeeded else 'errors'}"


class File(Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    name: str
    purpose: str
    bytes: int = 0
    created_at: float
    expires_at: float
    #: False while it is being uploaded.
    whole: bool = False
    #: If this is set, the file has no content of its own, but shows that job's results.
    job_key: int | None = None
    shows_errors: bool = False


class Line(NamedTuple):
    """One request of a job. `number` counts requests from 1; `line` is its place in the file."""

    number: int
    line: int
    custom_id: str
    #: Lines run in this order, which brings shared prefixes together.
    sort_key: bytes
    endpoint: str
    #: A JSON object, to which the job's parameters are yet to be added.
    body: bytes
    #: The reason that the line cannot be run, or "".
    problem: str

    @property
    def model_key(self) -> bytes:
        """The start of `sort_key`, which all the lines for one model share."""
        return self.sort_key[:4]


class Result(NamedTuple):
    number: int
    line: int
    custom_id: str
    succeeded: bool
    backend: str
    #: A line of OpenAI's Batch output, with no line end.
    json: bytes


class BadFile(Exception):
    """The file as a whole cannot be used."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(f"line {line}: {cause}" if line else cause)
        self.line = line
