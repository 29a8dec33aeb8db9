"""Makes a manifest from named tensors as they go by."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from weighbridge.checker.errors import BadInput
from weighbridge.checker.fingerprint.spec import LOSSY_CASTS
from weighbridge.checker.model.weights import LocalTensor
from weighbridge.checker.verify.reference.config import config_of
from weighbridge.checker.verify.reference.from_checkpoint import manifest_of_checkpoint
from weighbridge.checker.verify.reference.manifest import Manifest
from weighbridge.trainer import quantiser
from weighbridge.trainer.assembly import Recording, assemble
from weighbridge.trainer.placement import boxes_of, is_spread, plain_name
from weighbridge.trainer.shards import Shard, Shards, on_first_rank

NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


def pairs(tensors: NamedTensors) -> Iterable[tuple[str, torch.Tensor]]:
    return tensors.items() if isinstance(tensors, Mapping) else tensors


class ManifestRecorder:
    """Makes a manifest from named tensors as they go by. It keeps their fingerprints, and none of the tensors.

    `dtype` is what floats are cast to after they have gone by. `base`, a manifest or a checkpoint, supplies the tensors
    that do not go by, such as frozen ones. `masters` is the manifest of the trainer's own weights: it stands, whatever
    goes by, except for the tensors that are quantised from it. `config` is the model's config, as transformers'
    object, a mapping or a path; by default it is that of the masters or the base.
    """

    def __init__(
        self,
        *,
        dtype: torch.dtype | None = None,
        base: Manifest | str | Path | None = None,
        masters: Manifest | None = None,
        config: Any = None,
    ) -> None:
        if dtype is not None and str(dtype).removeprefix("torch.") not in LOSSY_CASTS:
            raise BadInput(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
        base = manifest_of_checkpoint(base) if isinstance(base, str | os.PathLike) else base
        for role, given in (("base", base), ("masters", masters)):
            if given is not None and not isinstance(given, Manifest):
                raise BadInput(f"{role} must be a manifest, not a {type(given).__name__}")
        self._dtype, self._base, self._masters = dtype, base, masters
        self._config = None if config is None else config_of(config)
        self._recording = Recording()
        self._spread = False
        self._fresh: set[str] = set()
        """The names that have gone by since the last manifest. Earlier values of the others are simply replaced."""

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """Reads the tensor now, so its memory may be reused at once."""
        name = _checked(name, tensor)
        self._spread |= is_spread(tensor)
        self._begin(name)
        if self._masters is None or tensor.dtype in quantiser.CODES or name not in self._masters.catalogue.index:
            self._read(self._recording.sent, boxes_of(name, tensor))

    def record(self, tensors: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Passes a stream through unchanged: `send(recorder.record(named_tensors))`."""
        for name, tensor in pairs(tensors):
            self.add(name, tensor)
            yield name, tensor

    def add_quantised(self, inputs: NamedTensors, outputs: NamedTensors) -> None:
        """Records what a quantiser made of whole tensors, and holds it against them within rounding."""
        sources = {_checked(name, tensor): tensor for name, tensor in pairs(inputs)}
        made = {_checked(name, tensor): tensor for name, tensor in pairs(outputs)}
        if spread := [name for name, tensor in (*sources.items(), *made.items()) if is_spread(tensor)]:
            raise BadInput(f"{spread[0]} is sharded, and a quantiser is checked on whole tensors: gather it first")
        for name in sources:
            self._begin(name)
        for name, tensor in made.items():
            self.add(name, tensor)
        for name, source in sources.items():
            codes = quantiser.codes_of(name, source, made)
            if codes:
                self._recording.codes[name] = codes
                self._read(self._recording.inputs, [LocalTensor(name, source)])
            if fault := quantiser.fault_in(name, source, codes, made):
                self._recording.faults[name] = fault

    def quantise(
        self, quantiser: Callable[[str, torch.Tensor], NamedTensors], tensors: NamedTensors
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields what `quantiser(name, tensor)` returns for each tensor, and checks it as `add_quantised` does."""
        for name, tensor in pairs(tensors):
            # A quantiser that scales in place would otherwise be held against its own work.
            outputs = list(pairs(quantiser(name, tensor.clone())))
            self.add_quantised({name: tensor}, outputs)
            yield from outputs

    def manifest(self, *, group: dist.ProcessGroup | None = None) -> Manifest:
        """With sharded tensors or a `group`, every rank of the group must call this, and each gets the whole manifest.

        The group's first rank supplies `base`, `masters` and `config`.
        """
        self._fresh.clear()
        own = self._recording.on_host()

        def whole(ranks: list[Recording]) -> Manifest:
            return assemble(ranks, base=self._base, masters=self._masters, config=self._config)

        if group is None and not (self._spread and dist.is_initialized()):
            return whole([own])
        return Manifest.from_document(on_first_rank(own, lambda ranks: whole(ranks).to_document(), group))

    def _begin(self, name: str) -> None:
        if name not in self._fresh:
            self._fresh.add(name)
            self._recording.replace(name)

    def _read(self, into: Shards, boxes: Iterable[LocalTensor]) -> None:
        for box in boxes:
            shard, earlier = Shard.of(box, self._dtype), into.setdefault(box.name, [])
            # A stream may be recorded on both sides of its quantiser, and then the codes are what is sent.
            if box.tensor.dtype in quantiser.CODES:
                earlier[:] = [one for one in earlier if not any(s.dtype in LOSSY_CASTS for _, s, _ in one.entries)]
            earlier.append(shard)


def _checked(name: object, tensor: object) -> str:
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise BadInput(f"expected a name and a tensor, not {name!r} and a {type(tensor).__name__}")
    return plain_name(name)
