"""What the seal's benchmarks share. It is not in `checker_common`, which must import under a release with no seal."""

from benchmarks.checker_common import seconds
from tests.seal.helpers import process_in_turn


def sealed_in_turn(model, modules, step):
    """The seconds that an engine's plugin adds, which seals a module whenever the engine post-processes it."""
    own = []

    def timed(module):
        own.append(seconds(lambda: step(module)))

    return seconds(lambda: process_in_turn(model, modules, timed)) - sum(own)
