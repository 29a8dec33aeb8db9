"""What stops a run. Both hold only text, so that they pass through Ray and collectives."""


class SetupError(RuntimeError):
    """Syncs cannot be verified as things are set up, so the run must not begin."""


class SyncFailed(RuntimeError):
    """A sync did not pass, and the run is set to stop on that."""
