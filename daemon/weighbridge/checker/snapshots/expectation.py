"""Which tensors the caller says should have changed since the snapshot."""

from collections import defaultdict
from collections.abc import Mapping

from weighbridge.checker.model.walk.search import Key, Kind
from weighbridge.checker.names import Patterns
from weighbridge.checker.pauses import paced
from weighbridge.checker.snapshots.pairing import Pair


class Expectation:
    """A broad pattern such as `*` also names constants, like the RoPE table. It is taken to mean the weights only."""

    def __init__(self, patterns: Patterns, pairs: Mapping[Key, Pair]) -> None:
        self.must: set[Key] = set()
        self.may: set[Key] = set()
        """Plain attributes, which an update may or may not recompute."""
        named: defaultdict[str, list[Pair]] = defaultdict(list)
        for pair in paced(pairs.values()) if patterns else ():
            if pair.tensor.numel():
                names = (pair.key, *pair.record.aliases, pair.origin() or pair.key)
                for pattern in {pattern for name in names for pattern in patterns.matches(*name)}:
                    named[pattern].append(pair)
        for matches in named.values():
            weights = [pair for pair in matches if _is_weight(pair)]
            self.must.update(pair.key for pair in weights or matches)
            self.may.update(pair.key for pair in matches if pair.record.kind is not Kind.NON_PERSISTENT)
        self.may |= self.must
        self.may |= {pair.key for pair in pairs.values() if _follows(pair, self.must)} if self.must else set()
        self.matched = [pattern for pattern in patterns if pattern in named]
        self.unmatched = [pattern for pattern in patterns if pattern not in named]


def _follows(pair: Pair, expected: set[Key]) -> bool:
    """Whether it is made from a weight that is to change, as `gemma_weight` or `weight_scale_swizzled` is."""
    if pair.record.kind in (Kind.PARAMETER, Kind.BUFFER) or pair.entry.module is None:
        return False
    attribute = pair.entry.attribute
    prefix = pair.key[1].removesuffix(attribute)
    origins = [(pair.key[0], prefix + name) for name in pair.entry.module._parameters if name in attribute]
    return any(key in expected for key in (*origins, pair.origin(scales=True)))


def _is_weight(pair: Pair) -> bool:
    if pair.record.kind is Kind.PARAMETER:
        return not (pair.entry.is_runtime_scale or pair.entry.is_marked)
    return pair.entry.in_adapter or pair.entry.module is None or bool(pair.origin())
