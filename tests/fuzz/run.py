"""Fuzzes one target with atheris: `python -m tests.fuzz.run TARGET [libFuzzer's options]`."""

import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["laneway", "laneway_backends"]):
    from tests.fuzz.seeds import SEEDS, mutate_json


def mutate(data, max_size, seed):
    """Mutates a JSON body, or the JSON of one event, as a tree; and anything else as bytes."""
    random, parts = Random(seed), data.split(b"data: ")
    if random.random() < (0.9 if len(parts) == 1 else 0.4):
        at = random.randrange(len(parts))
        with suppress(ValueError, RecursionError):
            parts[at] = mutate_json(parts[at], random) + b"\n\n"
            return b"data: ".join(parts)[:max_size]
    return atheris.Mutate(data, max_size)


def main(name, *options):
    target = {each.__name__: each for each in SEEDS}[name]
    (corpus := Path(".fuzz", name)).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    arguments = [name, f"-artifact_prefix={corpus}-", "-timeout=10", *options, str(corpus)]
    atheris.Setup(arguments, target, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
