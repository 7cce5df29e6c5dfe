"""A small linear model with weights that cannot be negative, fitted online by a Kalman filter."""

from collections.abc import Sequence
from operator import mul

from laneway.scheduling import tuning


class LinearModel:
    """One outlier barely moves it. A run of them means that the backend has changed, so every
    weight is rescaled and learned afresh."""

    def __init__(self, prior: Sequence[float]) -> None:
        self._prior = prior
        self._covariance: list[list[float]] = []
        self._outliers = 0
        self.reset()

    def reset(self) -> None:
        self.weights = list(self._prior)
        self.samples = 0
        self._reset_covariance()

    def adopt(self, weights: Sequence[float]) -> None:
        """Takes another's fit, with a little uncertainty."""
        self.weights, self.samples = list(weights), max(self.samples, tuning.ADOPTED_SAMPLES)
        self._reset_covariance(tuning.ADOPTED_UNCERTAINTY)

    def against_prior(self, features: Sequence[float]) -> float:
        """Returns the ratio of its prediction to the prior's."""
        return sum(map(mul, self.weights, features)) / sum(map(mul, self._prior, features))

    def learn(self, features: Sequence[float], observed: float, noise: float) -> None:
        """Fits one sample. `noise` is the standard deviation of `observed`."""
        weights, covariance = self.weights, self._covariance
        self.samples += 1
        for i, row in enumerate(covariance):
            scale = max(weights[i], self._prior[i] * tuning.MIN_DRIFT_SHARE)
            if row[i] < scale * scale:
                row[i] += (tuning.DRIFT * scale) ** 2
        predicted = sum(map(mul, weights, features))
        error = observed - predicted
        spread = [sum(map(mul, row, features)) for row in covariance]
        variance = sum(map(mul, spread, features)) + noise * noise
        # However noisy the times, a prediction can be too high by no more than itself.
        far_too_high = observed < predicted / tuning.OUTLIER_SIGMAS and -error > noise
        if far_too_high or error * error > tuning.OUTLIER_SIGMAS**2 * variance:
            sign = 1 if error > 0 else -1
            self._outliers = self._outliers + sign if self._outliers * sign > 0 else sign
            if predicted > 0 and (
                abs(self._outliers) >= tuning.OUTLIERS_THAT_MEAN_CHANGE
                or self.samples < tuning.FIRST_SAMPLES
            ):
                most = (
                    tuning.MAX_FIRST_RESCALE
                    if self.samples < tuning.FIRST_SAMPLES
                    else tuning.MAX_RESCALE
                )
                ratio = min(most, max(1 / most, observed / predicted))
                self.weights = [weight * ratio for weight in weights]
                self._reset_covariance()
                return
            variance = max(variance, error * error / tuning.OUTLIER_SIGMAS**2)
        else:
            self._outliers = 0
        for i, row in enumerate(covariance):
            gain = spread[i] / variance
            weights[i] += gain * error
            row[:] = [value - gain * other for value, other in zip(row, spread, strict=True)]
        self._raise_to_floors()

    def _raise_to_floors(self) -> None:
        """Raises each weight that is too low, and lowers those that had risen to make up for it."""
        floors = [each * tuning.MIN_WEIGHT_SHARE for each in self._prior]
        for i, row in enumerate(self._covariance):
            if (shortfall := floors[i] - self.weights[i]) > 0 and row[i] > 0:
                pairs = zip(self.weights, row, strict=True)
                self.weights = [weight + shortfall * each / row[i] for weight, each in pairs]
        self.weights = list(map(max, self.weights, floors))

    def _reset_covariance(self, share: float = 1.0) -> None:
        size = len(self._prior)
        self._outliers = 0
        self._covariance = [[0.0] * size for _ in range(size)]
        for i in range(size):
            self._covariance[i][i] = (share * max(self.weights[i], self._prior[i])) ** 2
