"""The agent's settings in the environment."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

ON = frozenset({"1", "true", "yes", "on"})
OFF = frozenset({"", "0", "false", "no", "off"})
SNAPSHOT_KEEPS = ("memory", "disk", "fingerprints")


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def flag(name: str, default: bool = False) -> bool:
    value = text(name).lower() or str(int(default))
    if value not in ON | OFF:
        raise ValueError(f"{name} is {value!r}; set it to 1 or 0")
    return value in ON


def items(name: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text(name).split(",") if item.strip())


def choice(name: str, choices: tuple[str, ...]) -> str:
    """One of `choices`; the first when the variable is unset."""
    value = text(name).lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; set it to one of: {', '.join(choices)}")
    return value


def max_pause_ms() -> float:
    value = text("WEIGHBRIDGE_MAX_PAUSE_MS") or "50"
    with suppress(ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise ValueError(f"WEIGHBRIDGE_MAX_PAUSE_MS is {value!r}; set it to a number of milliseconds, or to 0 for no limit")


def labels() -> dict[str, str]:
    pairs = {}
    for item in items("WEIGHBRIDGE_LABELS"):
        key, equals, value = item.partition("=")
        if not (equals and key.strip()):
            raise ValueError(f"WEIGHBRIDGE_LABELS holds {item!r}; write labels as pool=rollout,zone=a")
        pairs[key.strip()] = value.strip()
    return pairs


def may_leave_service() -> bool:
    """Whether the engine's health routes may be made to fail: by a quarantine, or for the length of a repair."""
    consents = ("WEIGHBRIDGE_ALLOW_QUARANTINE", "WEIGHBRIDGE_ALLOW_RESET")
    return bool(text("WEIGHBRIDGE_ADDRESS")) and any(text(name).lower() in ON for name in consents)


def mistakes() -> list[str]:
    """What is wrong with the variables, so that an engine can say so before it loads its weights."""
    readers: list[Callable[[], object]] = [
        partial(flag, name) for name in ("WEIGHBRIDGE", "WEIGHBRIDGE_ALLOW_RESET", "WEIGHBRIDGE_ALLOW_QUARANTINE")
    ]
    readers += [partial(choice, "WEIGHBRIDGE_SNAPSHOT", SNAPSHOT_KEEPS), partial(flag, "WEIGHBRIDGE_RECEIVED"), labels]
    readers.append(max_pause_ms)
    found = []
    for read in readers:
        try:
            read()
        except ValueError as error:
            found.append(str(error))
    return found


def values_dir() -> Path | None:
    folder = text("WEIGHBRIDGE_VALUES_DIR")
    return Path(folder).expanduser() if folder else None
