"""The value fingerprint of a quantised weight: the fingerprint of its float32 values, with -0 taken as 0."""

from weighbridge.checker.fingerprint.keys import Sums
from weighbridge.checker.fingerprint.tensors import Batch
from weighbridge.checker.formats import Quantised


def value_sums(weight: Quantised) -> Sums:
    """One for each matrix."""
    batch = Batch()
    place = batch.add_values(weight.coded())
    return batch.collect()[place][:, 0]
