"""Finds the prefill and decode engines that can work together, for `laneway check`."""

from collections.abc import Iterator, Mapping

from laneway.config.schema import Config
from laneway.core.settings import BackendSettings, cache_formats_match


def find_pairs(config: Config) -> dict[str, list[BackendSettings]]:
    """Maps each decode engine's name to the prefill engines that its configuration matches."""
    prefillers = [each for each in config.backends if each.prefills_for_others]
    return {
        decoder.name: [each for each in prefillers if _may_pair(each, decoder)]
        for decoder in config.backends
        if decoder.takes_transfers
    }


def describe_pairs(config: Config) -> Iterator[str]:
    for name, prefillers in find_pairs(config).items():
        if prefillers:
            yield f"{name} can take prefills from {', '.join(each.name for each in prefillers)}"


def unpaired(config: Config) -> Iterator[str]:
    """Yields a warning for each engine with a role that no other engine fits."""
    pairs = find_pairs(config)
    paired = {each.name for found in pairs.values() for each in found}
    paired.update(name for name, found in pairs.items() if found)
    for backend in config.backends:
        if backend.role and backend.name not in paired:
            outcome = "serves only whole requests" if backend.serves_whole else "serves nothing"
            yield (
                f"{backend.name} has no engine to pair with, so it {outcome}; a pair needs the "
                "same adapter, the same name for a model, and the same `hardware` or "
                "`transfer_group`"
            )


def mismatches(config: Config, formats: Mapping[str, str]) -> Iterator[str]:
    """Yields the pairs that the file allows and whose `Status.cache_format` differs."""
    for name, prefillers in find_pairs(config).items():
        for each in prefillers:
            own, other = formats.get(name, ""), formats.get(each.name, "")
            if not cache_formats_match(own, other):
                yield f"{name} ({own}) cannot take prefills from {each.name} ({other})"


def _may_pair(prefiller: BackendSettings, decoder: BackendSettings) -> bool:
    if prefiller is decoder and not decoder.pool:
        return False
    # An engine that lists no models may turn out to serve any model.
    listed = [each.models.keys() for each in (prefiller, decoder) if each.models]
    models = set(listed[0]).intersection(listed[-1]) if listed else {""}
    return any(prefiller.pairing(model) == decoder.pairing(model) for model in models)
