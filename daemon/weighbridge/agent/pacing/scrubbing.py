"""How much of the engine's time scrubbing may take."""

SERVING_SHARE = 0.01
SERVING_SLICE_SECONDS = 0.002
SERVING_GAP_SECONDS = SERVING_SLICE_SECONDS / SERVING_SHARE / 2
"""Between slices. The cadence may double it, and the share must not outgrow a slice meanwhile."""
IDLE_SHARE = 0.1
IDLE_SLICE_SECONDS = 0.05
# Shorter slices would go mostly to getting started.
SMALLEST_SLICE_SECONDS = 0.0005


class Pacer:
    """Earns a share of the time that passes, and is charged what scrubbing really took, overruns included."""

    def __init__(self, now: float) -> None:
        self._credit = 0.0
        self._last = now

    def allowance(self, now: float, *, idle: bool, budget: float) -> float:
        """Seconds to scrub for now; zero to skip this step. A `budget` per step replaces the default share."""
        elapsed, self._last = now - self._last, now
        if idle:
            earned, most = IDLE_SHARE * elapsed, IDLE_SLICE_SECONDS
        elif budget:
            earned, most = budget, budget
        else:
            earned, most = SERVING_SHARE * elapsed, SERVING_SLICE_SECONDS
        self._credit = min(self._credit + earned, most)
        return self._credit if self._credit >= min(SMALLEST_SLICE_SECONDS, most) else 0.0

    def charge(self, seconds: float) -> None:
        self._credit -= seconds
