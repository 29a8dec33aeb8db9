"""Picks the steps at which a serving engine pauses."""

import math

SMOOTHING = 0.2


class Cadence:
    """Ranks in lockstep wait for each other, so pauses at different steps would add up.

    They count the same steps, and each pauses at multiples of a power of two. So they agree without a message, and two
    ranks that time a step differently still share every pause of the one that pauses less often.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._step_seconds = 0.0
        self._left_at: float | None = None

    def arrive(self, now: float, *, idle: bool) -> None:
        """At a safe point. Unless the engine is `idle`, it has run a step since the last one."""
        self._steps += not idle
        if not idle and self._left_at is not None:
            weight = SMOOTHING if self._step_seconds else 1.0
            self._step_seconds += weight * (now - self._left_at - self._step_seconds)

    def leave(self, now: float) -> None:
        self._left_at = now

    def is_due(self, gap: float) -> bool:
        """Whether to pause now, so that between pauses the engine serves for `gap` seconds, or up to twice that."""
        if not 0 < self._step_seconds < gap:
            return True
        return self._steps % (1 << math.ceil(math.log2(gap / self._step_seconds))) == 0
