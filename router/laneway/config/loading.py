"""Reads a configuration file, and reports each of its faults by line."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.core.files import read_bounded
from laneway.core.text import decode_text

MAX_FILE_BYTES = 4 << 20

T = TypeVar("T")

# These keys hold names, which YAML could change: NO to false, 0123 to 83, or 3.10 to 3.1.
_NAMES = {"metadata", "user", "tenant", "model", "models", "name", "tags", "require"}
_CHANGED = re.compile(r"yes|no|on|off|0[\dxb]\w*|\d+[_:][\d_:]+|\d*\.\d*0", re.IGNORECASE)

_PLAIN_WORDS = {
    "missing": "this key is required",
    "model_type": "expected keys and values",
    "dict_type": "expected keys and values",
    "list_type": "expected a list; start each entry with `- `",
    "tuple_type": "expected a name or a list of names",
    "too_short": "at least one entry is needed",
}


def load_config(path: Path) -> Config:
    return load_file(path, Config.model_validate)


def load_file(path: Path, validate: Callable[[Any], T]) -> T:
    """Reads YAML or JSON. `validate` raises pydantic's errors, whose paths become lines."""
    try:
        content = _plain_spaces(decode_text(read_bounded(path, MAX_FILE_BYTES)))
        root: Any = yaml.compose(content, yaml.SafeLoader)
        if root is None:
            raise SetupError(f"{path}: the file is empty")
        problems = list(_duplicate_keys(root, set()))
        if not problems:
            _keep_names_as_typed(root, False, set())
            return validate(yaml.SafeLoader("").construct_document(root))
    except yaml.MarkedYAMLError as error:
        problems = [_syntax_problem(error)]
    except (yaml.YAMLError, UnicodeDecodeError):
        raise SetupError(f"{path}: this is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise SetupError(f"{path}: the file is nested too deeply") from None
    except ValidationError as error:
        problems = [_locate(root, detail) for detail in error.errors()]
    except ValueError as error:  # YAML takes 2026-13-45 for a date, and fails to build it.
        raise SetupError(f"{path}: {error}; put the value in quotes") from None
    raise SetupError("\n".join(f"{path}:{line}: {cause}" for line, cause in sorted(problems)))


def _plain_spaces(text: str) -> str:
    """Replaces the no-break spaces of pasted text, and JSON's tabs, which YAML would refuse."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def _syntax_problem(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    cause = f"not valid YAML: {error.problem}"
    if "'\\t'" in cause:
        cause = "YAML does not allow a tab here; use spaces"
    elif error.context and error.context_mark:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    return error.problem_mark.line + 1 if error.problem_mark else 1, cause


def _duplicate_keys(node: yaml.Node, visited: set[int]) -> Iterator[tuple[int, str]]:
    """Yields each repeated key's line and problem. YAML would silently keep the last."""
    if id(node) in visited:
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _duplicate_keys(item, visited)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                yield line, f"the key {name!r} is already set on line {lines[name]}"
            lines.setdefault(name, line)
            yield from _duplicate_keys(value, visited)


def _keep_names_as_typed(node: yaml.Node, holds_names: bool, visited: set[int]) -> None:
    if isinstance(node, yaml.ScalarNode):
        if holds_names and _CHANGED.fullmatch(node.value):
            node.tag = yaml.SafeLoader.DEFAULT_SCALAR_TAG
    elif id(node) not in visited:
        visited.add(id(node))
        for child in node.value:
            if isinstance(node, yaml.SequenceNode):
                _keep_names_as_typed(child, holds_names, visited)
                continue
            key, value = child
            # Under `models`, a mapping is a model's settings.
            is_name = holds_names and not isinstance(value, yaml.MappingNode)
            _keep_names_as_typed(key, holds_names, visited)
            _keep_names_as_typed(value, is_name or _plain(key.value) in _NAMES, visited)


def _plain(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _locate(node: yaml.Node, detail: ErrorDetails) -> tuple[int, str]:
    """Returns an error's message, and the line of the deepest key of its path in the file."""
    line, path = node.start_mark.line, ""
    for step in detail["loc"]:
        if step == "[key]":
            continue
        path += f"[{step}]" if isinstance(step, int) else f".{step}"
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            for key, value in sorted(node.value, key=lambda pair: pair[0].value != step):
                if _plain(key.value) == _plain(step):
                    node, line = value, key.start_mark.line
                    break
    cause = _PLAIN_WORDS.get(detail["type"], detail["msg"].removeprefix("Value error, "))
    return line + 1, f"{path.lstrip('.')}: {cause}" if path else cause
