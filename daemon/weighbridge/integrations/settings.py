"""An integration's settings. They are variables, so that they reach every process of a job in the same way."""

import math
import os
import time
import uuid
from dataclasses import dataclass

from weighbridge.agent import settings
from weighbridge.client import Client
from weighbridge.client.endpoint import DEFAULT_ADDRESS
from weighbridge.client.errors import WeighbridgeError
from weighbridge.integrations.errors import SetupError

ACTIONS = ("stop", "warn")
REFERENCES = ("shards", "stream")
ATTACH_SECONDS = 60.0
REACH_SECONDS = 10.0


@dataclass(frozen=True)
class Settings:
    run: str
    selector: str
    on_fail: str
    on_inconclusive: str
    reference: str
    attach_seconds: float
    allow_unmapped: bool
    skip: tuple[str, ...]

    @classmethod
    def from_environment(cls) -> "Settings":
        try:
            on_fail = settings.choice("WEIGHBRIDGE_ON_FAIL", ACTIONS)
            return cls(
                run=settings.text("WEIGHBRIDGE_RUN") or new_run(),
                selector=settings.text("WEIGHBRIDGE_SELECTOR"),
                on_fail=on_fail,
                on_inconclusive=settings.choice(
                    "WEIGHBRIDGE_ON_INCONCLUSIVE", ACTIONS if on_fail == ACTIONS[0] else ACTIONS[::-1]
                ),
                reference=settings.choice("WEIGHBRIDGE_REFERENCE", REFERENCES),
                attach_seconds=_seconds("WEIGHBRIDGE_ATTACH_SECONDS", ATTACH_SECONDS),
                allow_unmapped=settings.flag("WEIGHBRIDGE_ALLOW_UNMAPPED"),
                skip=settings.items("WEIGHBRIDGE_SKIP"),
            )
        except ValueError as error:
            raise SetupError(str(error)) from None


def new_run() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def _seconds(name: str, default: float) -> float:
    try:
        seconds = float(settings.text(name) or default)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} is {settings.text(name)!r}; set it to a number of seconds")
    return seconds


def require_daemon() -> None:
    try:
        with Client() as client:
            client.list_engines(timeout=REACH_SECONDS)
    except WeighbridgeError as error:
        raise SetupError(
            f"Weighbridge cannot use its daemon: {error}. Start `weighbridge serve`, and set WEIGHBRIDGE_ADDRESS to an "
            "address that every node of the job can reach"
        ) from None


def job_variables() -> dict[str, str]:
    """What every process of the job needs. Its engines get a label, by which its trainer finds them."""
    if mistakes := settings.mistakes():
        raise SetupError("; ".join(mistakes))
    own = Settings.from_environment()
    # A name that is reused after a restart must not find the engines of the job before.
    labels = {"run": own.run, "job": new_run()} | settings.labels()
    if "," in own.run:
        raise SetupError(f"WEIGHBRIDGE_RUN is {own.run!r}; it becomes a label, so it cannot hold a comma")
    return {name: value for name, value in os.environ.items() if name.startswith("WEIGHBRIDGE")} | {
        "WEIGHBRIDGE_ADDRESS": settings.text("WEIGHBRIDGE_ADDRESS") or DEFAULT_ADDRESS,
        "WEIGHBRIDGE_RUN": own.run,
        "WEIGHBRIDGE_LABELS": ",".join(f"{key}={value}" for key, value in labels.items()),
        "WEIGHBRIDGE_SELECTOR": own.selector or f"job={labels['job']}",
        # Only one engine can have a name, and each finds one of its own.
        "WEIGHBRIDGE_ENGINE": "",
        # The trainer's manifest says all that this would, which costs each rank a pass over every update.
        "WEIGHBRIDGE_RECEIVED": settings.text("WEIGHBRIDGE_RECEIVED") or "0",
    }
