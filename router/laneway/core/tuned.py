"""A model that a tenant has fine-tuned."""

from typing import NamedTuple

#: Its public name is `ft:BASE:NAME`.
PUBLIC_PREFIX = "ft:"
#: On an engine it has this and its job's id, a name that no caller may use.
ENGINE_PREFIX = "laneway-"


class TunedModel(NamedTuple):
    tenant: str
    name: str
    base: str
    job_id: str
    #: The folder of its LoRA adapter.
    path: str

    @property
    def engine_name(self) -> str:
        return ENGINE_PREFIX + self.job_id


def is_tuned_on_engine(listed: str) -> bool:
    return listed.startswith(f"{ENGINE_PREFIX}ft_")
