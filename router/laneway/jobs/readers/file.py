"""Reads a job's file into lines, as requests or as training examples."""

import io
from collections.abc import Iterator

from laneway.jobs.job import EMBEDDINGS, RESPONSES, BatchSpec, Line, TuningSpec
from laneway.jobs.readers.examples import read_examples
from laneway.jobs.readers.formats import read_records
from laneway.jobs.readers.requests import read_lines


def read_file(file: io.RawIOBase, name: str, spec: BatchSpec | TuningSpec) -> Iterator[Line]:
    if isinstance(spec, TuningSpec):
        return read_examples(read_records(file, name, "prompt", others=["messages"]), spec.model)
    others = ["messages", "input"] if spec.endpoint in (EMBEDDINGS, RESPONSES) else ["messages"]
    column, others = (spec.prompt_column, []) if spec.prompt_column else ("prompt", others)
    return read_lines(read_records(file, name, column, spec.id_column, others), spec)
