"""Which weights an engine holds, and what has been shown of them."""

from msgspec import Struct


class Weights(Struct, frozen=True):
    """Tells one state of an engine's weights from the next. The counts are summed over its ranks."""

    processes: str
    """A digest of the ranks' process ids."""
    version: str
    updates: int
    writes: int
    """Resets, restores and repairs."""
    moves: int
    """Wakes, and moves of experts or adapters."""

    def restarted_since(self, earlier: "Weights | None") -> bool:
        return earlier is not None and self.processes != earlier.processes

    def rewritten_since(self, earlier: "Weights | None") -> bool:
        """None stands for weights that are known to be gone."""
        then = earlier and (earlier.processes, earlier.updates, earlier.writes)
        return (self.processes, self.updates, self.writes) != then

    def follow(self, other: "Weights | None") -> bool:
        """As `rewritten_since`, where the other need not be the earlier if the processes are the same."""
        return not other or self.restarted_since(other) or (self.updates, self.writes) > (other.updates, other.writes)


class Standing(Struct):
    """Times are in seconds since 1970, and zero means never."""

    proved: Weights | None = None
    """The latest weights that passed a check against a reference, with nothing skipped."""
    proved_at: float = 0.0
    good_at: float = 0.0
    """When that check began to read."""
    unchanged_at: float = 0.0
    """When the latest clean scrub began, verified or not."""
    passed_at: float = 0.0
    """When a check of any kind last passed, other than a scrub of weights that were never verified."""
    reference: str = ""
    coverage: float | None = None
    run: str = ""
    doubt: str = ""
    """Why a watch cannot tell that they still are as they were."""
    unproved: str = ""
    """Why the latest check proved nothing."""
    repairs: list[float] = []
    """When the latest repairs began."""
