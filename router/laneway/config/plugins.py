"""Finds adapters by entry point. Laneway's own are found the same way as anyone's."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from laneway.adapter import Adapter
from laneway.core.section import did_you_mean

GROUP = "laneway.adapters"


def installed_adapters() -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group=GROUP)}


@cache
def find_adapter(name: str) -> type[Adapter]:
    installed = installed_adapters()
    if name not in installed:
        raise LookupError(f"no adapter {name!r} is installed; {did_you_mean(name, installed)}")
    try:
        adapter = installed[name].load()
    except Exception as error:
        raise LookupError(f"the adapter {name!r} failed to load: {error!r}") from error
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise LookupError(f"the entry point {name!r} is not a subclass of laneway.adapter.Adapter")
    return adapter
