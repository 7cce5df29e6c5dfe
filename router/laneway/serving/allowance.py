"""A budget for extra work, such as retries, that grows with the traffic it is extra to."""


class Allowance:
    """Each request earns `share` of one. At most `burst` can be saved up."""

    def __init__(self, share: float, burst: float) -> None:
        self.share = share
        self._burst = self._saved = burst

    def earn(self) -> None:
        self._saved = min(self._burst, self._saved + self.share)

    def available(self) -> bool:
        return self._saved >= 1 and self.share > 0

    def spend(self) -> bool:
        if spent := self.available():
            self._saved -= 1
        return spent
