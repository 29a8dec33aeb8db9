"""Counts what a check would ask of a GPU, and the instructions of its loops. It needs no GPU, and times nothing there.

    python benchmarks/checker_launches.py

The model has the tensors that SGLang holds of DeepSeek-V3 on one rank of eight. Their memory is never touched.
Exits 1 if a target is missed.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.checker_common import show
from tests.kernels.compiled import compiled
from tests.kernels.deepseek import counted, deepseek_v3
from weighbridge.checker import WeightChecker
from weighbridge.checker.fingerprint.devices.cuda.tiles import Variant

FIRST_RELEASE = 299
"""The instructions for 16 bytes in the FP8 loop of Weighbridge 0.1.0."""


def count_figures(name, model):
    checker = WeightChecker(model)
    figures, snapshot = [], counted(checker.snapshot)
    size = snapshot.result.bytes
    assert sum(bool(record.encoding) for record in snapshot.result.records.values()) == 6 * 61
    figures.append(f"DeepSeek-V3 at TP=8, {name}: {snapshot.result.tensors:,} tensors, {size / 1e9:.1f} GB")
    compare = counted(checker.compare)
    assert compare.result.ok and compare.result.bytes_checked == size, compare.result
    for check, counts in (("snapshot", snapshot), ("compare", compare)):
        figures += [
            (f"{check}, launches and copies", counts.launches, "", "<", 100),
            (f"{check}, waits for the device", counts.waits, "", "<=", 1),
            (f"{check}, bytes moved against the weights'", counts.bytes / size, "x", "<", 1.2),
        ]
    return figures


def code_figures():
    figures, built = ["compiled for sm_90"], {variant: compiled(variant, 90) for variant in Variant}
    for variant, one in built.items():
        loops = ", ".join(f"{loop.each:.0f}" for loop in sorted(one.loops, key=lambda loop: -loop.each))
        figures.append(
            f"  {variant.name}: {one.registers} registers; instructions for 16 bytes: {loops or 'no vectors'}"
        )
    # Of the loops for the three widths, that for single bytes is the longest.
    longest = max(loop.each for loop in built[Variant.ROWS].loops)
    return [
        *figures,
        ("the FP8 loop, instructions for 16 bytes", longest, "", "<=", FIRST_RELEASE / 2),
        ("spilled bytes in all kernels", sum(one.spilled_bytes for one in built.values()), "", "<=", 0),
    ]


def main():
    figures = [*count_figures("float32 scales", deepseek_v3()), *count_figures("UE8M0", deepseek_v3(packed=True))]
    sys.exit(0 if show([*figures, *code_figures()]) else 1)


if __name__ == "__main__":
    main()
