"""One model's settings and RoPE tables as they are now."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from weighbridge.checker.fingerprint.tensors import Piece, fingerprints, unreadable
from weighbridge.checker.model.config.fields import DecoderConfig
from weighbridge.checker.model.config.rope import rotations
from weighbridge.checker.model.config.tables import Reading, Rotation, examine
from weighbridge.checker.model.engines import arithmetic
from weighbridge.checker.model.engines.arithmetic import Setting, Table
from weighbridge.checker.model.families.table import FAMILIES
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.listing import identity
from weighbridge.checker.names import layer_of
from weighbridge.checker.pauses import paced
from weighbridge.checker.report import Cause, Finding


class HeldTable(NamedTuple):
    table: Table
    digest: int
    names: list[str]
    """In each of the layers that share it."""


class LiveArithmetic:
    def __init__(self, walk: Inventory, model: str) -> None:
        root = walk.models[model]
        self.model = model
        self.config = DecoderConfig.of_engine(root)
        self.is_known = type(root).__name__ in FAMILIES
        """Whether the family is known to derive its settings from the config in the usual ways."""
        self.settings: list[Setting] = []
        shared: dict[object, tuple[Table, list[str]]] = {}
        seen: dict[int, tuple[str, list[Setting | Table]]] = {}
        keys: dict[int, object] = {}
        for prefix, module, _ in paced(walk.modules(model)):
            if arithmetic.MARKS.isdisjoint(module.__dict__):
                continue
            first, found = seen.get(id(module)) or (prefix, arithmetic.read(prefix, module))
            if not found:
                continue
            seen[id(module)] = first, found
            for item in found if first is prefix or arithmetic.is_decoder(prefix) else ():
                if isinstance(item, Setting):
                    self.settings.append(item if first is prefix else item._replace(module=prefix))
                    continue
                name = prefix + item.name.removeprefix(first)
                if id(item) not in keys:
                    is_there = item.tensor.numel() and not unreadable(item.tensor)
                    keys[id(item)] = (identity(item.tensor), item.amplitude) if is_there else None
                if (key := keys[id(item)]) and (model, name) not in walk.left_out:
                    shared[key] = shared.get(key) or (item._replace(name=name), [])
                    shared[key][1].append(name)
        digests = fingerprints(Piece(table.tensor) for table, _ in shared.values())
        self.tables = [HeldTable(t, d, names) for (t, names), d in zip(shared.values(), digests, strict=True)]

    def read(self, held: HeldTable, preferred: Iterable[Rotation] = ()) -> Reading:
        """The engine's own config is always on offer: it tells a table that is damaged from one that is another's."""
        own = (one for kind in layer_types(self.config, held) for one in rotations(self.config, held.table, kind))
        return examine(held.table, held.digest, tuple(dict.fromkeys([*preferred, *own])))

    def damage(self, held: HeldTable, reading: Reading) -> Finding | None:
        if reading.cause is None:
            return None
        name = held.table.name
        return Finding(name, reading.cause, detail=reading.detail, model=self.model, rows=reading.rows)

    def faults(self) -> Iterator[tuple[HeldTable, Finding | None]]:
        """What is wrong with each table, as far as that shows with no reference."""
        for held in self.tables:
            reading = self.read(held)
            yield held, self.damage(held, reading) or self.stray_frequencies(held, reading)

    def stray_frequencies(self, held: HeldTable, reading: Reading) -> Finding | None:
        """Frequencies alone have no pattern to break, so only the config shows that they are damaged."""
        table = held.table
        is_stray = table.tensor.dim() == 1 and reading.is_fitted and self.is_known
        if is_stray and all(rotations(self.config, table, kind) for kind in layer_types(self.config, held)):
            detail = "it does not follow the rope_theta and rope_scaling of the engine's own config"
            return Finding(table.name, Cause.CHANGED, detail=detail, model=self.model)
        return None


def layer_types(config: DecoderConfig, held: HeldTable) -> dict[str, str]:
    """The types of the layers that read the table, each with the table's name in the first of them."""
    if held.table.layer_type or "layer_types" not in config.fields:
        return {held.table.layer_type: held.table.name}
    kinds: dict[str, str] = {}
    for name in held.names:
        kinds.setdefault(config.layer_type(layer_of(name)), name)
    return kinds
