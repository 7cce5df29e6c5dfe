"""A candidate fleet, and the configuration that stands for it."""

from typing import Any, NamedTuple

from laneway.config.schema import Config
from laneway.core.settings import BackendSettings, TransferProtocol
from laneway.tools.planning.prices import HOSTED, KINDS, PREFILL, PriceList


class FleetSpec(NamedTuple):
    """A candidate fleet, as the number of units of each kind."""

    gpu: int = 0
    tpu: int = 0
    lpu: int = 0
    prefill: int = 0

    def __str__(self) -> str:
        return " + ".join(f"{count} {unit_name(kind)}" for kind, count in self.units.items())

    @property
    def units(self) -> dict[str, int]:
        return {kind: count for kind, count in zip(KINDS, self, strict=True) if count}

    def is_within(self, other: "FleetSpec") -> bool:
        """Whether `other` has the same kinds, and at least as much of each.

        A new kind can do harm: one GPU among TPUs draws all the bulk work to itself.
        """
        return all(0 < a <= b or a == b for a, b in zip(self, other, strict=True))

    def rent(self, price_list: PriceList) -> float:
        """Returns the fleet's cost per hour, excluding anything that is paid by the token."""
        return sum(price_list.prices[kind].per_hour * n for kind, n in self.units.items())


class _Emulated(BackendSettings):
    transfer_protocol = TransferProtocol("emulated")


def unit_name(kind: str) -> str:
    return "prefill GPU" if kind == PREFILL else kind.upper()


def largest_fleet(price_list: PriceList) -> FleetSpec:
    return FleetSpec(**{kind: unit.max_units for kind, unit in price_list.prices.items()})


def configure(fleet: FleetSpec, price_list: PriceList) -> Config:
    """Builds a configuration with a backend for each unit. No adapter is looked up."""
    roles: dict[str, Any] = {PREFILL: "prefill", "gpu": "decode"} if fleet.prefill else {}
    backends: list[BackendSettings] = [
        _Emulated(
            name=f"{kind}-{number}",
            adapter="emulated",
            hardware="gpu" if kind == PREFILL else kind,
            role=roles.get(kind),
            labels=("hosted" if kind == HOSTED else "owned",),
            models={"model": "model"},
            price=price_list.prices[kind],
        )
        for kind, count in fleet.units.items()
        for number in range(count)
    ]
    return Config.model_construct(backends=backends, classes=price_list.classes)


def kind_of(backend: BackendSettings) -> str:
    return PREFILL if backend.role == "prefill" else backend.hardware
