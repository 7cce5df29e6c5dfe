"""A limit that tenants share, such as request slots or memory."""

# A tenant may hold this many times what it leaves free: four fifths of the whole, if it is alone.
HELD_TO_FREE = 4


class FairShares:
    """Divides a limit among tenants, so that each may use idle capacity but none may take it all.

    The more a tenant holds, the more it must leave free, so the heaviest tenant is refused first.
    Network switches share their buffers in the same way.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.by_tenant: dict[str, int] = {}
        #: False if there is only one tenant, which then leaves room only for smaller requests.
        self.is_shared = True

    def take(self, tenant: str, amount: int) -> bool:
        """Takes an amount if it fits, and returns whether it did."""
        held = self.by_tenant.get(tenant, 0) + amount
        if self.size - self.used - amount < (held if self.is_shared else amount) // HELD_TO_FREE:
            return False
        self.used, self.by_tenant[tenant] = self.used + amount, held
        return True

    def could_fit(self, amount: int) -> bool:
        return self.size - amount >= amount // HELD_TO_FREE

    def add(self, tenant: str, amount: int) -> None:
        """Takes an amount, or gives a negative one back."""
        self.used += amount
        if held := self.by_tenant.get(tenant, 0) + amount:
            self.by_tenant[tenant] = held
        else:
            self.by_tenant.pop(tenant, None)
