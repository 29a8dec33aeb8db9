"""How the lengths of made-up requests spread around the ones that were given."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tensor_cast.errors import BadInput

MAX_FACTOR = 10.0
MAX_SIGMA = 3.0
_NAMED = {
    "equal": "uniform 1-1",
    "fixed": "uniform 1-1",
    "varied": "uniform 0-2",
    "long tail": "lognormal 1",
    "lognormal": "lognormal 1",
    "sharegpt": "exponential",
}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_FORMS = "equal, varied, long-tail, sharegpt, 'uniform 0.8-1.0', 'lognormal 1.2' or exponential"


class Spread(NamedTuple):
    """A distribution of factors on a length."""

    kind: str
    low: float = 0.0  # for lognormal, sigma
    high: float = 0.0

    @property
    def mean(self) -> float:
        return (self.low + self.high) / 2 if self.kind == "uniform" else 1.0

    def draw(self, length: int, count: int, rng: Callable[[], np.random.Generator], most: int) -> np.ndarray:
        """In a random order. Making a generator takes longer than a short run, so equal lengths make none."""
        if self.kind == "uniform" and self.low == self.high:
            return np.full(count, min(max(round(length * self.low), 1), most), dtype=np.int64)
        return self.rising(length, count, most)[rng().permutation(count)]

    def rising(self, length: int, count: int, most: int) -> np.ndarray:
        """Evenly spaced quantiles, so that even a short run has the whole spread. The cut at `most` keeps the mean."""
        quantiles = (np.arange(count) + 0.5) / count
        if self.kind == "uniform":
            factors = self.low + (self.high - self.low) * quantiles
        elif self.kind == "exponential":
            factors = -np.log1p(-quantiles)
        else:
            factors = np.exp(self.low * np.array(list(map(NormalDist().inv_cdf, quantiles.tolist()))))
        # If the last k are cut, the others share what is left of the total. The right k gives the largest scale.
        scale = ((length * self.mean * count - most * np.arange(count)[::-1]) / factors.cumsum()).max()
        return np.clip(np.rint(factors * scale), 1, most).astype(np.int64)


@functools.lru_cache(maxsize=64)
def parse_lengths(text: str) -> tuple[Spread, Spread]:
    """The prompts' spread and the outputs'. A slash parts the two where they differ."""
    parts = text.split("/")
    if len(parts) > 2:
        raise BadInput(f"lengths takes at most two spreads, PROMPTS/OUTPUTS, not {text[:80]!r}.", "lengths")
    return _spread(parts[0]), _spread(parts[-1])


def _spread(text: str) -> Spread:
    words = " ".join(re.sub(r"[:=_]|(?<=[a-z])-", " ", text.lower()).replace("\N{EN DASH}", "-").split())
    words = _NAMED.get(words, words)
    if words == "exponential":
        return Spread(words)
    if match := re.fullmatch(rf"uniform {_NUMBER} ?- ?{_NUMBER}", words):
        low, high = map(float, match.groups())
        if not (low <= high and 0 < high <= MAX_FACTOR):
            raise BadInput(f"lengths: uniform takes two rising factors up to {MAX_FACTOR:g}, not {text!r}.", "lengths")
        return Spread("uniform", low, high)
    if match := re.fullmatch(rf"lognormal {_NUMBER}", words):
        if float(match[1]) > MAX_SIGMA:
            raise BadInput(f"lengths: lognormal takes a sigma up to {MAX_SIGMA:g}, not {text!r}.", "lengths")
        return Spread("lognormal", float(match[1]))
    raise BadInput(f"lengths must be {_FORMS}, not {text[:80]!r}.", "lengths")
