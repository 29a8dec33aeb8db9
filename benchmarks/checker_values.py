"""Checks that decode values on the CPU, beside the same checks by fingerprints alone, in one process.

    python benchmarks/checker_values.py [--threads N] [--layers N]

Exits 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import nn

from benchmarks.checker_common import MIB, best_of, in_block_fp8, in_mxfp4, model_of, passing, show, size_of
from benchmarks.verify import dense, require, write
from weighbridge.checker import WeightChecker
from weighbridge.checker.verify import SurveyPlan, judge, manifest_of_checkpoint, survey


def quantised_at_load(layers):
    """An engine's model in block FP8, the bf16 checkpoint that it came from, and a checkpoint of its own codes."""
    model, original = dense(layers, 2048, 16, 8, 128, 6144)
    exported = dict(original)
    for path, layer in model.named_modules():
        if path.endswith("_proj"):
            for leaf, tensor in in_block_fp8(layer.weight.data).items():
                setattr(layer, leaf, nn.Parameter(tensor, requires_grad=False))
            layer.quant_method = SimpleNamespace(weight_block_size=[128, 128], is_checkpoint_fp8_serialized=False)
    for name in [name for name in original if "_proj" in name]:
        exported[name], exported[f"{name}_scale_inv"] = in_block_fp8(original[name]).values()
    return model, original, exported


def verifier(checker, tensors, path, *, by_value):
    """What a rank and its daemon do once the checkpoint's manifest is at hand. By value, the rank reads the file."""
    manifest = manifest_of_checkpoint(write(tensors, path))
    plan = SurveyPlan.make(manifest, path)

    def verify():
        report = judge(manifest, {0: survey(checker, plan)})
        require(report)
        assert any("within rounding" in note for note in report.notes) == by_value

    return verify


def verify_figures(layers):
    model, original, exported = quantised_at_load(layers)
    checker = WeightChecker(model)
    with tempfile.TemporaryDirectory() as folder:
        values, fingerprints = best_of(
            7,
            verifier(checker, original, Path(folder) / "bf16.safetensors", by_value=True),
            verifier(checker, exported, Path(folder) / "fp8.safetensors", by_value=False),
        )
    times = f"by value against bf16 {values * 1e3:.0f}, by fingerprints against FP8 {fingerprints * 1e3:.1f}"
    return [
        f"verify of {size_of(model) / MIB:.0f} MiB of block FP8, in ms: {times}",
        ("by value, against by fingerprints", values / fingerprints, "x", "<=", 20),
    ]


def snapshot_figures(name, tensors_of, layers, target):
    model = model_of(layers, tensors_of)
    checker, size = WeightChecker(model), size_of(model)
    assert sum(bool(record.encoding) for record in checker.snapshot().records.values()) == 4 * layers
    compare, snapshot = best_of(7, passing(checker), checker.snapshot)
    rates = f"compare {size / compare / 1e9:.1f}, snapshot {size / snapshot / 1e9:.1f}"
    figures = [f"{name}, {size / MIB:.0f} MiB, GB/s: {rates} ({snapshot / compare:.1f}x)"]
    return [*figures, ("snapshot, against compare", snapshot / compare, "x", "<=", target)] if target else figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--layers", type=int, default=6, help="of Qwen3-1.7B, 48 MiB each in FP8")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{options.threads} threads")
    figures = [
        *verify_figures(options.layers),
        *snapshot_figures("block FP8", in_block_fp8, options.layers, 4),
        *snapshot_figures("MXFP4", in_mxfp4, options.layers, None),
    ]
    sys.exit(0 if show(figures) else 1)


if __name__ == "__main__":
    main()
