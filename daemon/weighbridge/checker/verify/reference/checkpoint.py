"""Finds the files of a safetensors checkpoint, and the file that each tensor should come from."""

import glob
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from weighbridge.checker.errors import BadInput
from weighbridge.checker.verify.reference.config import CONFIG_FILE
from weighbridge.checker.verify.reference.safetensors_file import Stored, open_regular, read_header, unique_keys

INDEX_SUFFIX = ".safetensors.index.json"
USUAL_FILE = "model.safetensors"
USUAL_INDEX = "model" + INDEX_SUFFIX
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".distcp")
CHECKPOINT_SUFFIXES = (".safetensors", ".json", *PICKLE_SUFFIXES)
ADAPTER_CONFIG = "adapter_config.json"
MAX_INDEX_BYTES = 100_000_000

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]{0,95})/\w[\w.-]{0,95})(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)
_NUMBERED = re.compile(r"(.*-)(\d{1,6})-of-(\d{1,6})\.safetensors")


class NoSuchCheckpoint(BadInput):
    """The path does not exist, or the hub has no such model."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on this host. Making one reads its index and no shard."""

    path: Path
    shards: list[Path]
    index: Path | None = None
    weight_map: dict[str, Path] = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()

    @property
    def config(self) -> Path | None:
        """A file that is not named as a model's own, such as an adapter's, may lie beside another model's config."""
        is_folder = self.path not in (self.index, *self.shards)
        file = self.path / CONFIG_FILE if is_folder else self.path.with_name(CONFIG_FILE)
        return file if (is_folder or self.path.name in (USUAL_FILE, USUAL_INDEX)) and file.is_file() else None

    @property
    def adapter_config(self) -> Path | None:
        """PEFT's, if this is an adapter."""
        file = self.shards[0].with_name(ADAPTER_CONFIG)
        return file if file.exists() else None

    @property
    def files(self) -> list[Path]:
        """Every file that is read. Some may be links."""
        return [file for file in (self.index, *self.shards, self.config, self.adapter_config) if file]

    @property
    def stamp(self) -> str:
        """Changes when any of the files does."""
        digest = hashlib.sha256()
        for path in self.files:
            with os.fdopen(open_regular(path), "rb") as file:
                facts = os.fstat(file.fileno())
            digest.update(repr((str(path), facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)).encode())
        return digest.hexdigest()

    def read_headers(self) -> tuple[dict[str, Stored], list[str]]:
        """Returns each tensor's place, and notes on what is odd."""
        tensors: dict[str, Stored] = {}
        shadowed, unlisted = [], []
        for path in self.shards:
            for name, stored in read_header(path).items():
                if self.weight_map.get(name, path) != path:
                    shadowed.append(f"{name} is also in {path.name}")
                    continue
                if name in tensors:
                    raise BadInput(
                        f"{name} is in both {tensors[name].path} and {path}, and no index says which is meant"
                    )
                if self.index and name not in self.weight_map:
                    unlisted.append(f"{name} in {path.name}")
                tensors[name] = stored
        for name, path in self.weight_map.items():
            if name not in tensors:
                raise BadInput(f"{path} does not hold {name}, although {self.index} says so")
        if not tensors:
            raise BadInput(f"{self.path} holds no tensors")
        notes = list(self.notes)
        if shadowed:
            notes.append(f"{_some(shadowed)}: the manifest follows the index, and a loader may not")
        if unlisted:
            notes.append(f"the index omits {_some(unlisted)}: loaders read such tensors, so the manifest has them")
        return tensors, notes


def is_hub_id(source: str) -> bool:
    """Whether `source` reads as ORG/NAME[@REVISION] and not as a path. Asks nobody."""
    found = _HUB_ID.fullmatch(source)
    if found is None or ".." in source or source.endswith(CHECKPOINT_SUFFIXES):
        return False
    # `checkpoints/step-5OO`, beside a folder called checkpoints, is a typing error that should not reach the hub.
    return not os.path.lexists(found["owner"])


def resolve_checkpoint(source: str | Path | Checkpoint) -> Checkpoint:
    """Takes a folder, a safetensors file, an index, or a hub id, which it downloads."""
    if isinstance(source, Checkpoint):
        return source
    if source == "":
        raise BadInput("the checkpoint's path is empty")
    if isinstance(source, str) and is_hub_id(source):
        return _of_folder(_download(source))
    path = Path(os.path.expanduser(source)).absolute()  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        if path.is_dir():
            return _of_folder(path)
        if not path.exists():
            raise NoSuchCheckpoint(f"there is no file or folder {source} (a hub id has the form ORG/NAME)")
    except OSError as error:
        raise BadInput(f"cannot read {source}: {error.strerror}") from error
    if path.suffix == ".json":
        return _of_index(path, path)
    if path.suffix in PICKLE_SUFFIXES:
        raise BadInput(f"{path} is a pickle. Pickles are never loaded: convert it to safetensors")
    return Checkpoint(path, [path])


def _of_folder(folder: Path) -> Checkpoint:
    # macOS leaves `._NAME` files beside the real ones.
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [USUAL_INDEX] if USUAL_INDEX in names else [name for name in names if name.endswith(INDEX_SUFFIX)]
    files = [name for name in names if name.endswith(".safetensors")]
    if len(indexes) > 1:
        raise BadInput(f"{folder} has several indexes ({', '.join(indexes)}): name the one that you mean")
    if indexes:
        indexed = _of_index(folder, folder / indexes[0], files)
        if USUAL_FILE not in files or not (stale := _why_stale(indexed, folder / USUAL_FILE)):
            return indexed
        note = f"{indexes[0]} is stale, since {stale}: the manifest is of {USUAL_FILE}, which transformers loads"
        return Checkpoint(folder, [folder / USUAL_FILE], notes=(note, *_ignored(files, {USUAL_FILE})))
    if USUAL_FILE in files:
        return Checkpoint(folder, [folder / USUAL_FILE], notes=_ignored(files, {USUAL_FILE}))
    if not files:
        pickles = [name for name in names if name.endswith(PICKLE_SUFFIXES)]
        hint = f". Pickles such as {pickles[0]} are never loaded: convert them to safetensors" if pickles else ""
        raise BadInput(f"{folder} holds no .safetensors file{hint}")
    _check_numbering(folder, files)
    return Checkpoint(folder, [folder / name for name in files])


def _why_stale(indexed: Checkpoint, single: Path) -> str:
    """Repositories often keep the index of the sharded model that their one file was made from."""
    if indexed.shards == [single]:
        lacking = indexed.weight_map.keys() - read_header(single).keys()
        return f"it lists {_some(sorted(lacking))}, which the file lacks" if lacking else ""
    absent = [shard.name for shard in indexed.shards if not os.path.lexists(shard)]
    return f"the folder lacks {_some(absent)}" if absent and single not in indexed.shards else ""


def _check_numbering(folder: Path, files: list[str]) -> None:
    """Without an index, only their names show that a shard is missing."""
    series: dict[tuple[str, str, int], set[int]] = {}
    for found in filter(None, map(_NUMBERED.fullmatch, files)):
        series.setdefault((found[1], found[3], len(found[2])), set()).add(int(found[2]))
    for (stem, count, digits), numbers in series.items():
        first = 0 if 0 in numbers else 1
        for number in range(first, first + int(count)):
            if number not in numbers:
                raise BadInput(f"{folder / f'{stem}{number:0{digits}}-of-{count}.safetensors'} is missing")


def _of_index(path: Path, index: Path, neighbours: list[str] | None = None) -> Checkpoint:
    weight_map = _read_index(index)
    paths = {name: index.parent / name for name in sorted(set(weight_map.values()))}
    notes = _ignored(neighbours or [], {shard.name for shard in paths.values()})
    return Checkpoint(path, sorted(set(paths.values())), index, {k: paths[v] for k, v in weight_map.items()}, notes)


def _read_index(index: Path) -> dict[str, str]:
    with os.fdopen(open_regular(index), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_INDEX_BYTES:
            raise BadInput(f"{index} is too large to be an index")
        text = file.read(size)
    try:
        document = json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{index} is not a valid index: {error}") from error
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not weight_map or not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise BadInput(f'{index} is not a valid index: it needs a "weight_map" from tensor names to file names')
    for name in set(weight_map.values()):
        entry = PurePosixPath(name)
        if entry.is_absolute() or ".." in entry.parts or not entry.parts or not name.isprintable():
            raise BadInput(f"{index} names {name!r}, which is not a file inside the checkpoint's folder")
        if entry.suffix in PICKLE_SUFFIXES:
            raise BadInput(f"{index} names the pickle {name}. Pickles are never loaded: convert it to safetensors")
    return weight_map


def _download(source: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    repo, _, revision = source.partition("@")

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(repo, revision=revision or None, allow_patterns=patterns))
        except GatedRepoError as error:
            raise BadInput(f"{repo} is gated: accept its terms on the hub, and set HF_TOKEN") from error
        except (RepositoryNotFoundError, RevisionNotFoundError) as error:
            raise NoSuchCheckpoint(f"{source} is neither a path here nor a model that the hub shows you") from error
        except Exception as error:  # The hub's client raises its transport's errors as they are.
            reason = str(error).strip().partition("\n")[0]
            raise NoSuchCheckpoint(f"{source} is not a path here, and the hub did not supply it: {reason}") from error

    # Many repositories hold their weights twice, so fetch only what the index names.
    folder = fetch(["config.json", ADAPTER_CONFIG, USUAL_INDEX])
    if (folder / USUAL_INDEX).exists():
        shards = set(_read_index(folder / USUAL_INDEX).values())
        folder = fetch([USUAL_INDEX, *map(glob.escape, shards)])
        return folder if all((folder / name).exists() for name in shards) else fetch([USUAL_FILE])
    if not ((folder := fetch([USUAL_FILE])) / USUAL_FILE).exists():
        folder = fetch(["*.safetensors", "*" + INDEX_SUFFIX])
    if not any(folder.glob("*.safetensors")):
        raise BadInput(f"{source} has no .safetensors file at its top. Pickles are never loaded")
    return folder


def _ignored(files: list[str], used: set[str]) -> tuple[str, ...]:
    others = [name for name in files if name not in used]
    return (f"not part of the checkpoint, and left out: {_some(others)}",) if others else ()


def _some(items: list[str]) -> str:
    return items[0] + (f" (and {len(items) - 1} more)" if len(items) > 1 else "")
