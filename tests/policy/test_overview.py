"""What `laneway check` says of spending caps."""

import pytest

from laneway.config.schema import Config
from laneway.policy.overview import describe_routing


@pytest.mark.parametrize(
    ("limits", "said"),
    [
        ({"tokens_per_day": 9}, "no spending cap of its own"),
        ({"dollars_per_month": 900}, "at most $900 per month"),
        ({"dollars_per_day": 50, "dollars_per_hour": 0}, "at most $0 per hour and $50 per day"),
    ],
)
def test_each_cap_in_dollars_is_shown(limits, said):
    price = {"input_per_mtok": 1, "output_per_mtok": 1}
    groq = {"name": "g", "adapter": "groq", "models": ["m"], "limits": limits, "price": price}
    line = next(describe_routing(Config.model_validate({"backends": [groq]})))
    assert line.endswith(f"leaves the network, {said})")
