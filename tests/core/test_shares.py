from hypothesis import given
from hypothesis import strategies as st

from laneway.core.shares import FairShares


def fill(shares, tenant, amount):
    while shares.take(tenant, amount):
        pass


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(50, 5000)), min_size=1))
def test_whatever_three_tenants_take_a_fourth_finds_room(greed):
    shares = FairShares(10_000)
    for tenant, amount in greed:
        fill(shares, tenant, amount)
    assert shares.take("quiet", 50)


def test_what_is_idle_is_lent_and_all_of_it_comes_back():
    shares = FairShares(1000)
    fill(shares, "a", 1)
    assert shares.used == 800
    shares.add("a", -800)
    assert (shares.used, shares.by_tenant) == (0, {})
