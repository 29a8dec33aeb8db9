"""A rank's side of verifying settings and RoPE tables: against the reference's config, or for replicas to vote on."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from weighbridge.checker.fingerprint.tensors import fingerprint
from weighbridge.checker.model.config.fields import DecoderConfig
from weighbridge.checker.model.config.live import HeldTable, LiveArithmetic, layer_types
from weighbridge.checker.model.config.rope import rotations, scaling_words
from weighbridge.checker.model.config.settings import READ_AS_IT_GOES, Expected, expected, same
from weighbridge.checker.model.config.tables import Reading, Rotation, step_of
from weighbridge.checker.model.engines.arithmetic import FIXED_TABLE, Setting, Table, Value
from weighbridge.checker.model.walk.inventory import Inventory
from weighbridge.checker.model.walk.search import LiveTensor
from weighbridge.checker.names import Patterns, is_adapter, layer_of, unwrapped
from weighbridge.checker.report import Cause, Severity
from weighbridge.checker.verify.surveying.arithmetic_rows import Arithmetic, SampleRow, SettingRow, TableRow, shown
from weighbridge.checker.verify.surveying.builder import SurveyBuilder
from weighbridge.checker.verify.surveying.plan import SurveyPlan

BY_FLAG = "; the operator overrode it by a flag"
UNUSUAL = "; this family may derive it in a way of its own"
AS_TEXT = "the reference's config has text here, where a number belongs"
SAMPLED_POSITIONS = (0, 1, 2, 3, 7, 15, 31, 63, 127, 255, 1023, 4095)
SAMPLED_COLUMNS = 16


@functools.lru_cache(maxsize=1 << 14)
def _place_of(module: str) -> tuple[int | None, str]:
    """A module's layer, and the name that it has in every layer."""
    layer = layer_of(module)
    return layer, module.replace(f".{layer}.", ".N.", 1)


def survey_arithmetic(
    builder: SurveyBuilder, walk: Inventory, plan: SurveyPlan, main: str
) -> tuple[Arithmetic | None, set[int]]:
    """Returns what the judge needs, if anything, and the ids of the walk's entries that have been dealt with."""
    result, skip = Arithmetic(), Patterns(plan.skip)
    taken: set[int] = set()
    for model in walk.models:
        if is_adapter(model) and model != main:
            continue
        live, builder.model = LiveArithmetic(walk, model), model
        if plan.config and model == main:
            trial = _Trial(builder, live, plan.config, walk, skip)
            trial.run()
            result.held_against_config, done = True, live.tables
        else:
            faults = list(live.faults())
            builder.report.findings += [fault for _, fault in faults if fault]
            done = [held for held, fault in faults if fault or plan.catalogue is None]
            if plan.catalogue is None:
                _describe(result, live, walk.hints.overrides if model == main else {}, skip)
        entries = (walk.by_name.get((model, held.table.name)) for held in done)
        taken.update(id(entry) for entry in entries if entry is not None)
    if plan.catalogue is None:
        others = [one for one in walk.entries if FIXED_TABLE.search(one.attribute) and id(one) not in taken]
        by_flag = _overrides_rope(walk.hints.overrides)
        result.samples = [row for entry in others for row in _sampled(entry, by_flag)]
    return result if result != Arithmetic() else None, taken


def _overrides_rope(overrides: Mapping[str, Any]) -> bool:
    fields = DecoderConfig({}, {}).overridden(overrides).fields
    return any(key.startswith("rope_") or key == "partial_rotary_factor" for key in fields)


def _sampled(entry: LiveTensor, by_flag: bool) -> list[SampleRow]:
    """One for each of its names, since a pipeline's stages know it by different ones."""
    tensor = entry.tensor.detach()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if tensor.dim() < 2 or not tensor.numel() or not tensor.is_floating_point():
        return []
    positions = [at for at in SAMPLED_POSITIONS if at < len(tensor)]
    held = tensor[positions].flatten(1)
    values = held[:, :: -(-held.shape[1] // SAMPLED_COLUMNS)].float().nan_to_num(9).tolist()
    device = torch.cuda.get_device_name(tensor.device) if tensor.is_cuda else tensor.device.type
    form, digest = f"{list(tensor.shape)} {tensor.dtype} {device}", f"{fingerprint(tensor):x}"
    rows = list(zip(positions, values, strict=True))
    keys = entry.key, *entry.aliases
    return [SampleRow(model, unwrapped(name), form, digest, held.shape[1], rows, by_flag) for model, name in keys]


def _describe(result: Arithmetic, live: LiveArithmetic, overrides: Mapping[str, Any], skip: Patterns) -> None:
    flagged = DecoderConfig({}, {}).overridden(overrides).fields
    rope_flagged = _overrides_rope(overrides)
    for setting in (*live.settings, *_config_settings(live.config)):
        if skip.match(live.model, setting.name):
            continue
        kind = live.config.layer_type(layer_of(setting.module))
        rule = expected(live.config, setting.field, setting.module, kind) if setting.module != "config." else None
        key = rule.key if rule else setting.field
        by_flag = any(name in key for name in flagged) or (rope_flagged and "rope_scaling" in key)
        by_flag = by_flag and (rule is None or rule.accepts(setting.value))
        result.settings.append(SettingRow(live.model, unwrapped(setting.name), key, setting.value, by_flag))
    for held in live.tables:
        reading, table = live.read(held), held.table
        if reading.rotation is not None:
            step = step_of(table.tensor) if reading.is_fitted else 0.0
            rows = min(table.length or len(table.tensor), len(table.tensor)) if table.tensor.dim() == 2 else 0
            names = [unwrapped(name) + (f"[{table.first_row}:]" if table.first_row else "") for name in held.names]
            by_flag = rope_flagged and not reading.is_fitted
            if not (
                table.tensor.dim() == 1 and table.scaling in ("dynamic", "longrope") and "original" not in names[0]
            ):
                row = TableRow(live.model, names, *reading.rotation, step, rows, table.theta, table.scaling, by_flag)
                result.tables.append(row)


def _config_settings(config: DecoderConfig) -> list[Setting]:
    values = ((key, config.fields[key]) for key in READ_AS_IT_GOES if key in config.fields)
    plain = ((key, str(list(value)) if isinstance(value, list | tuple) else value) for key, value in values)
    return [Setting("config.", key, value) for key, value in plain if isinstance(value, Value)]


class _Trial:
    """Holds one model against the reference's config."""

    def __init__(
        self, builder: SurveyBuilder, live: LiveArithmetic, stated: Mapping[str, Any], walk: Inventory, skip: Patterns
    ) -> None:
        self._builder, self._live, self._skip = builder, live, skip
        self._reference = DecoderConfig.of_reference(stated)
        self._flagged = self._reference.overridden(walk.hints.overrides) if walk.hints.overrides else None
        self._context = walk.hints.context_length or self._reference.number("max_position_embeddings")
        self._named: set[str] = set()
        """What findings have called the fields that differ."""

    def run(self) -> None:
        # Layers repeat, so one verdict serves all those of a type.
        verdicts: dict[tuple[str, str, str, Value], tuple[Severity | None, str] | None] = {}
        type_of = functools.cache(self._reference.layer_type)
        for setting in self._live.settings:
            layer, role = _place_of(setting.module)
            kind = type_of(layer)
            key = role, setting.field, kind, setting.value
            if key not in verdicts:
                verdicts[key] = self._verdict(setting, kind)
            if verdict := verdicts[key]:
                self._say(setting.name, *verdict)
        for held in self._live.tables:
            self._hold_table(held)
        self._hold_config()

    def _say(self, name: str, severity: Severity | None, detail: str, size: int = 0) -> None:
        """With no severity, it is listed as not checked."""
        if self._skip.match(self._live.model, name):
            self._builder.leave_out(name, "skipped by request", size)
        elif severity is None:
            self._builder.leave_out(name, detail, size)
        else:
            self._builder.find(name, Cause.CONFIG_DIFFERS, detail, severity=severity)

    def _verdict(self, setting: Setting, kind: str) -> tuple[Severity | None, str] | None:
        def rule_of(config: DecoderConfig | None) -> Expected | None:
            layer_type = kind if config is self._reference else config and config.layer_type(layer_of(setting.module))
            return expected(config, setting.field, setting.module, layer_type or "") if config else None

        value = setting.value
        if (rule := rule_of(self._reference)) is None or (rule.is_guess and not rule.accepts(value)):
            return None, "the reference's config does not state this setting"
        if rule.accepts(value) or (setting.field == "sliding_window" and self._is_never_reached(value, rule)):
            return None
        if _is_text_for_number(rule.values[0], value):
            return None, AS_TEXT
        detail = f"{rule.key} is {shown(value)} in the engine, and {shown(rule.values[0])} in the reference's config"
        self._named.add(rule.key)
        if (flagged := rule_of(self._flagged)) and flagged.accepts(value):
            return Severity.WARNING, detail + BY_FLAG
        if setting.field == "sliding_window" and type(value) is int and rule.accepts(value - 1):
            return Severity.WARNING, f"{detail}: the engine does not count the present token"
        # If the engine's own config gives the value by the usual rule, that rule holds for this family too.
        own = rule_of(self._live.config)
        is_spelt_alike = rule.key in self._live.config.fields or rule.key not in self._reference.fields
        if (self._live.is_known and rule.is_firm) or (own and same(own.values[0], value) and is_spelt_alike):
            return Severity.ERROR, detail
        return None, detail + UNUSUAL

    def _is_never_reached(self, value: Value, rule: Expected) -> bool:
        """A window as long as the longest sequence is no window, and one more token does not matter."""
        windows = [one for one in (value, rule.values[0]) if isinstance(one, int | float)]
        return bool(windows and self._context) and min(windows) >= self._context and max(windows) - min(windows) <= 1

    def _hold_table(self, held: HeldTable) -> None:
        table, kinds = held.table, layer_types(self._reference, held)
        wanted = {kind: rotations(self._reference, table, kind) for kind in kinds}
        flagged = [one for kind in kinds if self._flagged for one in rotations(self._flagged, table, kind)]
        reading = self._live.read(held, [*(one for each in wanted.values() for one in each), *flagged])
        if damage := self._live.damage(held, reading):
            note = self._other_base(table, next(iter(kinds))) if not flagged else ""
            self._builder.report.findings.append(replace(damage, detail=f"{damage.detail}; {note}") if note else damage)
            return
        if reading.unread_rows:
            reason = "the engine added these rows by another rule, past the positions that the table was made for"
            size = reading.unread_rows * table.tensor[0].nbytes
            self._builder.leave_out(f"{table.name}[{len(table.tensor) - reading.unread_rows}:]", reason, size)
        for kind, name in kinds.items():
            if not wanted[kind]:
                if stray := self._live.stray_frequencies(held, reading):
                    self._builder.report.findings.append(stray)
                self._say(name, None, "the reference's config has no RoPE of a known kind", table.tensor.nbytes)
            elif reading.rotation not in wanted[kind]:
                self._say(name, *self._table_verdict(table, kind, reading, flagged), table.tensor.nbytes)

    def _other_base(self, table: Table, kind: str) -> str:
        thetas = [rope["rope_theta"] for rope in self._reference.ropes_of(kind)]
        own = self._live.config.ropes_of(kind)
        theta = table.theta or (own[0]["rope_theta"] if len(own) == 1 else None)
        if theta is None or not thetas or any(same(theta, one) for one in thetas):
            return ""
        return f"rope_theta is {shown(theta)} in the engine, and {shown(thetas[0])} in the reference's config"

    def _table_verdict(
        self, table: Table, kind: str, reading: Reading, flagged: list[Rotation]
    ) -> tuple[Severity | None, str]:
        rope, other_base = self._reference.ropes_of(kind)[0], self._other_base(table, kind)
        detail = other_base or (
            f"it does not follow the reference's rope_parameters: rope_theta {shown(rope['rope_theta'])}, "
            f"rope_scaling {scaling_words(rope)}. The engine's rope_scaling is {table.scaling}"
        )
        if reading.rotation in flagged:
            return Severity.WARNING, detail + BY_FLAG
        is_unstated = other_base and not _states(self._reference.fields, table.theta)
        is_from_own_config = not reading.is_fitted and self._live.config.ropes.keys() == self._reference.ropes.keys()
        if self._live.is_known or is_from_own_config or is_unstated:
            return Severity.ERROR, detail
        return None, detail + UNUSUAL

    def _hold_config(self) -> None:
        wanted = {setting.field: setting.value for setting in _config_settings(self._reference)}
        flagged = {setting.field: setting.value for setting in _config_settings(self._flagged or self._reference)}
        in_layers = {setting.field for setting in self._live.settings}
        for _, key, value in _config_settings(self._live.config):
            if key not in wanted or key not in self._reference.stated or same(value, wanted[key]):
                continue
            if key in in_layers or key in " ".join(self._named):
                continue
            if key == "sliding_window":
                rule, own = (expected(config, key, "", "") for config in (self._reference, self._live.config))
                if not rule or not own or rule.accepts(own.values[0]) or self._is_never_reached(own.values[0], rule):
                    continue
            detail = f"{key} is {shown(value)} in the engine's config, and {shown(wanted[key])} in the reference's"
            if _is_text_for_number(wanted[key], value):
                self._say(f"config.{key}", None, AS_TEXT)
            elif same(value, flagged.get(key)):
                self._say(f"config.{key}", Severity.WARNING, detail + BY_FLAG)
            else:
                self._say(f"config.{key}", Severity.ERROR, detail)


def _is_text_for_number(stated: Value, held: Value) -> bool:
    return isinstance(stated, str) and isinstance(held, int | float)


def _states(value: Any, number: float | None) -> bool:
    """Whether a config has the number as a base of any kind."""
    if number is None:
        return True
    if isinstance(value, Mapping):
        return any(
            _states(one, number)
            for key, one in value.items()
            if isinstance(one, Mapping) or any(word in str(key) for word in ("theta", "base"))
        ) or any("ratio" in str(key) and "rope" in str(key) for key in value)
    return any(_states(one, number) for one in value) if isinstance(value, list) else same(value, number)
