"""Tensor names: matching them against a user's patterns, and reading their place in the model."""

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache

from weighbridge.checker.errors import BadInput

LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks|block|transformer_blocks)\.(\d+)(?:\.|$)")
_MAX_LAYER_DIGITS = 9
_GRAM, _MAX_REMEMBERED = 10, 1 << 15
_FEW_GRAMS = 48
"""Looking for this many in a name is as quick as cutting it into all the pieces of their width."""
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_WRAPPERS = re.compile(
    r"^(?:(?:module|_orig_mod)\.)*(?:base_model\.model\.)?"
    r"|(?<=\.)(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\."
)
"""What DDP, torch.compile, activation checkpointing, FSDP and LoRA put into names."""


class Patterns:
    """Substrings or wildcard patterns over tensor names. `draft` alone, or `draft:PATTERN`, picks one model."""

    def __init__(self, patterns: Iterable[str] | None = ()) -> None:
        # A lone string would otherwise be read letter by letter, and match every tensor.
        listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
        for pattern in listed:
            if not isinstance(pattern, str) or not pattern.strip():
                raise BadInput(f"a tensor pattern must be a non-empty string, not {pattern!r}")
        self._patterns = tuple(dict.fromkeys(listed))

    def __iter__(self) -> Iterator[str]:
        return iter(self._patterns)

    def __len__(self) -> int:
        return len(self._patterns)

    def match(self, model: str, name: str) -> str | None:
        """The first pattern that matches."""
        found = self._index.matches(model, name)
        return found[0] if found else None

    def matches(self, model: str, name: str) -> list[str]:
        return list(self._index.matches(model, name))

    @cached_property
    def _index(self) -> "_Index":
        return _index_of(self._patterns)


class _Index:
    """Tries on a name only those patterns whose rarest few characters of plain text it contains."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        self._patterns = patterns
        self._known: dict[tuple[str, str], tuple[str, ...]] = {}
        self._by_model: dict[str, list[int]] = {}
        self._test = cache(_compile)
        forms = [(at, form) for at, one in enumerate(patterns) for form in {one, one.rpartition(":")[2]}]
        grams = [_grams(form) for _, form in forms]
        counts = Counter(itertools.chain.from_iterable(grams))
        self._by_gram: dict[str, list[int]] = {}
        for (at, _), own in zip(forms, grams, strict=True):
            self._by_gram.setdefault(min(own, key=counts.__getitem__, default=""), []).append(at)
        self._always = self._by_gram.pop("", [])
        sizes = Counter(map(len, self._by_gram))
        widths = [width for width, size in sizes.items() if size > _FEW_GRAMS]
        self._few = [gram for gram in self._by_gram if len(gram) not in widths]
        self._cuts = cache(lambda length: [slice(at, at + n) for n in widths for at in range(length - n + 1)])

    def matches(self, model: str, name: str) -> tuple[str, ...]:
        if (found := self._known.get((model, name))) is None:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            found = self._known[model, name] = self._find(model, name)
        return found

    def _find(self, model: str, name: str) -> tuple[str, ...]:
        if model not in self._by_model:
            named = [at for at, one in enumerate(self._patterns) if _is_model(one, model)]
            self._by_model[model] = self._always + named
        grams = [name[cut] for cut in self._cuts(len(name))] + [gram for gram in self._few if gram in name]
        hits = [self._by_gram[gram] for gram in self._by_gram.keys() & grams]
        if not (hits or self._by_model[model]):
            return ()
        candidates = map(self._patterns.__getitem__, sorted(set(self._by_model[model]).union(*hits)))
        return tuple([pattern for pattern in candidates if self._test(pattern)(model, name)])


_index_of = lru_cache(maxsize=8)(_Index)


def _plain_stretches(pattern: str) -> list[str]:
    """Any name that matches contains each of them. What follows a `[` may be a set of characters."""
    return pattern.partition("[")[0].replace("?", "*").split("*")


def _grams(pattern: str) -> list[str]:
    stretches = _plain_stretches(pattern)
    width = min(_GRAM, max(map(len, stretches)))
    return [text[at : at + width] for text in stretches for at in range(len(text) - width + 1)]


def _is_model(wanted: str, model: str) -> bool:
    return model == wanted or model.startswith(f"{wanted}:")


def _compile(pattern: str) -> Callable[[str, str], bool]:
    owner, _, rest = pattern.rpartition(":")
    whole = _name_test(pattern)
    if ":" not in pattern:
        return lambda model, name: whole(name) or _is_model(pattern, model)
    tail = _name_test(rest)
    return lambda model, name: whole(name) or _is_model(pattern, model) or (_is_model(owner, model) and tail(name))


def _name_test(pattern: str) -> Callable[[str], bool]:
    if not any(character in pattern for character in "*?["):
        return lambda name: pattern in name
    # A wildcard pattern may begin at any dot, so that `layers.*.mlp.*` needs no leading `model.`.
    wildcard, plain = cache(lambda: re.compile(rf"(?:^|\.){fnmatch.translate(pattern)}")), _plain_stretches(pattern)
    return lambda name: all(map(name.__contains__, plain)) and (pattern in name or bool(wildcard().search(name)))


@lru_cache(maxsize=16384)
def layer_of(name: str) -> int | None:
    found = LAYER.search(name)
    return int(found[1]) if found and len(found[1]) <= _MAX_LAYER_DIGITS else None


def kind_of(name: str) -> str:
    """What the same tensor of every layer and every expert is called."""
    return _NUMBER.sub("N", unwrapped(name))


def runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The half-open ranges that the numbers make up."""
    result: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if result and result[-1][1] == number:
            result[-1] = (result[-1][0], number + 1)
        else:
            result.append((number, number + 1))
    return result


def spans(numbers: Iterable[int], limit: int = 6) -> str:
    """`0-2, 5`, cut after `limit` ranges."""
    ranges = runs(numbers)
    text = ", ".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in ranges[:limit])
    rest = sum(stop - start for start, stop in ranges[limit:])
    return f"{text} and {rest} more" if rest else text


def counted(noun: str, numbers: Iterable[int]) -> str:
    """`rank 1`, or `layers 0-60`."""
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {spans(distinct)}"


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def is_adapter(model: str) -> bool:
    return model.startswith(("lora", "adapter"))


@lru_cache(maxsize=16384)
def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
