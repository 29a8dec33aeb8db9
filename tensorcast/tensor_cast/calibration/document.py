"""A calibration, and its file."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tensor_cast.calibration.bands import ANY, Bands, Kind, widening
from tensor_cast.calibration.constants import CONSTANTS
from tensor_cast.calibration.curves import REQUIRED_FAMILIES, Curve
from tensor_cast.device import DeviceProfile, list_devices
from tensor_cast.text import load_json

FORMAT = "weighbridge-calibration"
FORMAT_VERSION = 2
MAX_FILE_BYTES = 4 << 20
DEFAULT_PATH = Path(__file__).with_name("default.json")
_VALUE_RANGE = (1e-6, 1e6)
_NONE, _MANY = _VALUE_RANGE[0], 1000
_SPLIT_OFF = {"transfer": "dispatch", "collective_floor": "dispatch_floor", "start_ms": "intake_ms"}
_SPLIT_OFF |= {"kernel_floor": "expert_floor"}
_ADDED = dict.fromkeys(
    (
        "schedule_us",
        "message_us",
        "draft_us",
        "expert_launch",
        "serial_launch",
        "streaming_us",
        "piecewise_launch",
        "intake_token_us",
    ),
    _NONE,
)
_ADDED |= {"yearly_gain": 1.0}


class CalibrationError(ValueError):
    """A calibration file that cannot be used, or measurements that cannot be fitted."""


@dataclass(frozen=True, eq=False)
class Calibration:
    curves: Mapping[str, Mapping[str, Curve]] = field(repr=False)  # device, architecture or "any" -> family -> curve
    constants: Mapping[str, float] = field(repr=False)
    bands: Mapping[str, Bands] = field(repr=False)  # "any", "uneven", or "DEVICE/ENGINE" from a user's own runs
    served: Mapping[str, str] = field(default_factory=dict)  # "DEVICE" or "DEVICE/ENGINE" -> `figures`
    source: str = ""
    coverage: Mapping[str, int] = field(default_factory=dict, repr=False)  # a trait of runs -> campaigns that have it

    def bands_for(self, kind: Kind, device: DeviceProfile, engine: str) -> Bands:
        """A user's own, for runs like theirs. Otherwise the shipped ones, wider where little was measured."""
        own = self.bands.get(f"{device.name}/{engine}")
        if own and self.has_runs(device, engine) and (not own.like or any(each.is_near(kind) for each in own.like)):
            return own
        shipped = self.bands.get(kind.band, self.bands[ANY])
        return shipped.widened(widening(kind, self.coverage, device_measured=self.covers(device, "")))

    def curves_for(self, device: DeviceProfile) -> dict[str, Curve]:
        table = self.curves
        return {**table["any"], **table.get(device.architecture, {}), **table.get(device.name, {})}

    def has_runs(self, device: DeviceProfile, engine: str | None = None) -> bool:
        """Whether serving runs on this very device went into the fit; one that only shares its name has none.

        A user's own runs count for their engine alone, and for any engine if none is given.
        """
        own = (
            [name for name in self.served if name.startswith(f"{device.name}/")]
            if engine is None
            else [f"{device.name}/{engine}"]
        )
        return figures(device) in (self.served.get(name) for name in (device.name, *own))

    def covers(self, device: DeviceProfile, engine: str | None = None) -> bool:
        """Whether any measurement of this device, of kernels or of serving, went into the fit."""
        timed = device.name in self.curves and figures(device) in map(figures, list_devices())
        return timed or self.has_runs(device, engine)

    def to_document(self) -> str:
        document = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "source": self.source,
            "served": dict(self.served),
            "coverage": dict(self.coverage),
            "bands": {scope: asdict(bands) for scope, bands in self.bands.items()},
            "constants": dict(self.constants),
        }
        # One line per curve keeps the file readable and its diffs small.
        curves = ",\n".join(
            f"  {json.dumps(scope)}: {{\n"
            + ",\n".join(f"   {json.dumps(family)}: {json.dumps(asdict(curve))}" for family, curve in table.items())
            + "\n  }"
            for scope, table in self.curves.items()
        )
        return json.dumps(document, indent=1).removesuffix("\n}") + f',\n "curves": {{\n{curves}\n }}\n}}\n'

    @classmethod
    def from_document(cls, document: str | bytes) -> Calibration:
        if len(document) > MAX_FILE_BYTES:
            raise CalibrationError(f"a calibration holds at most {MAX_FILE_BYTES} bytes")
        try:
            table = load_json(document)
        except (ValueError, RecursionError) as error:
            raise CalibrationError(f"not a calibration: it is not JSON ({error})") from None
        if not isinstance(table, dict) or table.get("format") != FORMAT:
            raise CalibrationError("not a calibration: `weighbridge calibrate` writes them")
        if table.get("version") not in (1, FORMAT_VERSION):
            raise CalibrationError(
                f"the calibration has version {table.get('version')!r}, and this release reads versions "
                f"1 and {FORMAT_VERSION}: upgrade, or run `weighbridge calibrate` again"
            )
        try:
            return _parse(table) if table["version"] == FORMAT_VERSION else _from_version_1(_parse(table))
        except KeyError as error:
            raise CalibrationError(f"damaged calibration: {error} is missing") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise CalibrationError(f"damaged calibration: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces `path` in one step, so that a failure leaves an earlier calibration whole."""
        path = Path(path)
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            draft.write_text(self.to_document(), encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibration:
        try:
            with Path(path).expanduser().open("rb") as file:
                return cls.from_document(file.read(MAX_FILE_BYTES + 1))
        except OSError as error:
            raise CalibrationError(f"{path}: {error.strerror}") from None
        except CalibrationError as error:
            raise CalibrationError(f"{path}: {error}") from None


@functools.lru_cache(maxsize=256)
def figures(device: DeviceProfile) -> str:
    """The figures that a fit depends on. If they change, its measurements are of another device."""
    rates = (device.memory_bandwidth / 1e9, device.peak_flops("bf16") / 1e12, device.intra_node.bandwidth / 1e9)
    return "{:g} GB/s, {:g} TFLOP/s, {:g} GB/s link".format(*rates)


@functools.cache
def default_calibration() -> Calibration:
    return Calibration.load(DEFAULT_PATH)


def _parse(table: dict[str, Any]) -> Calibration:
    curves = {
        scope: {family: _curve(family, curve) for family, curve in families.items()}
        for scope, families in table["curves"].items()
    }
    for family in REQUIRED_FAMILIES:
        if family not in curves["any"]:
            raise KeyError(f"curves.any.{family}")
    for name in table["constants"]:
        if name.partition("[")[0] not in CONSTANTS:
            raise ValueError(f"unknown constant {name!r}")
    bands = {scope: _bands(band) for scope, band in table["bands"].items()}
    if "any" not in bands:
        raise KeyError("bands.any")
    constants = {name: _number(name, value) for name, value in table["constants"].items()}
    served = {name: str(value) for name, value in table["served"].items()}
    coverage = {name: int(_number(name, count, low=0)) for name, count in table.get("coverage", {}).items()}
    return Calibration(curves, constants, bands, served, str(table.get("source", "")), coverage)


def _from_version_1(old: Calibration) -> Calibration:
    """Version 2 split some constants and added others. These values give the steps the times that they had."""
    constants = dict(old.constants)
    for name, value in old.constants.items():
        base, bracket, scope = name.partition("[")
        if base in _SPLIT_OFF:
            constants[_SPLIT_OFF[base] + bracket + scope] = value
    if "expert_imbalance" in constants:
        constants["expert_imbalance"] /= math.sqrt(2 * constants.get("expert_evenness", 1.0))
    # Its bands were sized on closed loops alone, and it does not say how many.
    coverage = dict.fromkeys((*old.served, "closed loop", "dense", "experts"), _MANY)
    return replace(old, constants=constants | _ADDED, coverage=coverage)


def _bands(table: dict[str, Any]) -> Bands:
    like = tuple(
        Kind(str(kind["setup"]), tuple(map(str, kind["traits"])), _spans(kind["spans"]))
        for kind in table.get("like", ())
    )
    throughput = _band(table["throughput"]) if table.get("throughput") else None
    return Bands(_band(table["ttft"]), _band(table["tpot"]), throughput, like)


def _spans(pairs: list[list[float]]) -> tuple[tuple[float, float], ...]:
    prompts, outputs, loads = (
        (_number("a span", low, high=1e12), _number("a span", high, high=1e12)) for low, high in pairs
    )
    return prompts, outputs, loads


def _curve(family: str, table: dict[str, Any]) -> Curve:
    return Curve(
        _number(f"{family}.floor_us", table["floor_us"]),
        _number(f"{family}.memory", table["memory"], high=1.0),
        _number(f"{family}.compute", table["compute"], high=1.0),
        _number(f"{family}.serial_us", table["serial_us"], low=0.0),
    )


def _band(pair: list[float]) -> tuple[float, float]:
    low, high = pair
    return _number("a band's low end", low, high=1.0), _number("a band's high end", high, low=1.0)


def _number(name: str, value: Any, low: float = _VALUE_RANGE[0], high: float = _VALUE_RANGE[1]) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high or math.isnan(value):
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
    return float(value)
