"""Estimators that learn online: a small linear model, a quantile, and a rate."""

import math
from collections.abc import Sequence
from operator import mul

from laneway.scheduling import tuning


class LinearModel:
    """A Kalman filter over weights that stay positive.

    One outlier barely moves it. A run of them means that the backend has changed, or that the prior
    was wrong, so every weight is rescaled and learned afresh.
    """

    def __init__(self, prior: Sequence[float]) -> None:
        self.prior, self.samples = prior, 0
        self.start_from(prior)

    def start_from(self, weights: Sequence[float], uncertainty: float = 1.0) -> None:
        """Takes these weights, each with a standard deviation of this share of itself."""
        self.weights, self._outliers = list(weights), 0
        self._covariance = [[0.0] * len(weights) for _ in weights]
        for i, row in enumerate(self._covariance):
            row[i] = (uncertainty * max(weights[i], self.prior[i])) ** 2

    def predict(self, features: Sequence[float]) -> float:
        total: float = sum(map(mul, self.weights, features))
        return total

    def learn(self, features: Sequence[float], observed: float, noise: float) -> None:
        """Fits one sample. `noise` is the standard deviation of `observed`."""
        weights, covariance = self.weights, self._covariance
        self.samples += 1
        for i, row in enumerate(covariance):
            if row[i] < (scale := max(weights[i], self.prior[i] / 10)) ** 2:
                row[i] += (tuning.DRIFT * scale) ** 2
        error = observed - (predicted := self.predict(features))
        spread = [sum(map(mul, row, features)) for row in covariance]
        variance = sum(map(mul, spread, features)) + noise * noise
        # However noisy the times, a prediction can be too high by no more than itself.
        far_too_high = observed < predicted / tuning.OUTLIERS and -error > noise
        if far_too_high or error * error > tuning.OUTLIERS**2 * variance:
            sign = 1 if error > 0 else -1
            self._outliers = self._outliers + sign if self._outliers * sign > 0 else sign
            # A prior is given up sooner, but not for one slow sample: an engine starts cold.
            is_new = self.samples <= tuning.OUTLIERS and self._outliers != 1
            if is_new or abs(self._outliers) >= tuning.OUTLIERS:
                self.start_from([each * max(observed, noise) / predicted for each in weights])
                return
            variance = max(variance, error * error / tuning.OUTLIERS**2)
        else:
            self._outliers = 0
        for i, row in enumerate(covariance):
            gain = spread[i] / variance
            weights[i] += gain * error
            row[:] = [value - gain * other for value, other in zip(row, spread, strict=True)]
        self._raise_to_floors()

    def _raise_to_floors(self) -> None:
        """Raises each weight that is too low, and lowers those that had risen to make up for it."""
        floors = [each / 100 for each in self.prior]
        for i, row in enumerate(self._covariance):
            if (shortfall := floors[i] - self.weights[i]) > 0 and row[i] > 0:
                pairs = zip(self.weights, row, strict=True)
                self.weights = [weight + shortfall * each / row[i] for weight, each in pairs]
        self.weights = list(map(max, self.weights, floors))


def toward_quantile(estimate: float, sample: float) -> float:
    """Moves an estimate toward the value that only `OVERRUN_SHARE` of the samples exceed."""
    return estimate * math.exp(4 * tuning.SMOOTHING * ((sample > estimate) - tuning.OVERRUN_SHARE))


class Rate:
    """An amount per second, over about the last `memory_s`."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s, self._per_s, self._at = memory_s, 0.0, -math.inf

    def add(self, amount: float, now: float) -> None:
        self._per_s, self._at = self.per_s(now) + amount / self._memory_s, now

    def per_s(self, now: float) -> float:
        return self._per_s * math.exp(min(0.0, self._at - now) / self._memory_s)
