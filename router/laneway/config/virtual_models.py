"""The top-level `models`: aliases, fallbacks and splits over the models that backends serve."""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from laneway.core.section import Amount, Section, as_list, did_you_mean

MAX_DEPTH, MAX_PATHS = 8, 64

#: A chain of names, from the name that a caller asks for to a model that a backend serves.
Path = tuple[str, ...]
Name = Annotated[str, Field(min_length=1, max_length=256)]


def _as_weight(value: Any) -> Any:
    return value.strip().removesuffix("%") if isinstance(value, str) else value


class VirtualModel(Section):
    #: The models to try, in order. An alias is a list of one model.
    fallback: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    #: Relative weights.
    split: dict[Name, Annotated[Amount, BeforeValidator(_as_weight, float | str)]] = {}

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.fallback) == bool(self.split):
            raise ValueError("expected a model's name, or one of `fallback` and `split`")
        if self.split and not any(self.split.values()):
            raise ValueError("a split needs a weight above 0")
        return self

    @property
    def targets(self) -> tuple[str, ...]:
        return self.fallback or tuple(self.split)


def _as_alias(value: Any) -> Any:
    return {"fallback": [value]} if isinstance(value, str | int | float) else value


VirtualModelMap = dict[
    Name, Annotated[VirtualModel, BeforeValidator(_as_alias, VirtualModel | str)]
]


def paths_from(models: Mapping[str, VirtualModel], path: Path) -> Iterator[Path]:
    """Yields every path to a served model. A name that refers to itself means the served model."""
    name = path[-1]
    if name not in models or name in path[:-1] or len(path) > MAX_DEPTH + 1:
        yield path
    else:
        for target in models[name].targets:
            yield from paths_from(models, (*path, target))


def unsound_names(
    models: Mapping[str, VirtualModel], listed: Collection[str], lists_all: bool
) -> Iterator[tuple[str, str]]:
    """Yields each invalid name with its problem. `listed` are the models that backends list."""
    for name, model in models.items():
        for target in model.targets:
            if "*" in target:
                yield name, f"{target!r} is a pattern; name one model"
            elif lists_all and target not in listed and target not in models:
                yield name, f"no model {target!r}; {did_you_mean(target, {*listed, *models})}"
        for count, path in enumerate(paths_from(models, (name,)), start=1):
            if problem := _problem(path, count, listed):
                yield name, problem
                break


def _problem(path: Path, count: int, listed: Collection[str]) -> str:
    *above, last = path
    if last in above and not (last == above[-1] and last in listed):
        return f"these names form a cycle: {' -> '.join(path[above.index(last) :])}"
    if len(above) > MAX_DEPTH:
        return f"names may nest at most {MAX_DEPTH} deep"
    return f"a name may lead to at most {MAX_PATHS} models" if count > MAX_PATHS else ""
