"""All that is to be run on a GPU: the `gpu` tests, the checker beside a bare read and SGLang's way, and the seal.

    python benchmarks/checker_cuda.py

Needs only torch, Triton, numba and pytest, and no install of Weighbridge. Exits 1 if a test fails or a target is
missed, and 2 if there is no device. `--device cpu --layers 1 --shrink 64` rehearses it without one.
"""

import argparse
import gc
import sys
import time
from importlib import import_module
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "daemon")]


class Struct:
    def __init_subclass__(cls, **options):
        pass


# The checker imports these for its documents and checkpoints, of which nothing here has any.
for name in ("msgspec", "psutil"):
    try:
        import_module(name)
    except ImportError:
        sys.modules[name] = mock.MagicMock(Struct=Struct)

import pytest  # noqa: E402
import torch  # noqa: E402

from benchmarks import checker_common as common  # noqa: E402
from benchmarks.seal_common import sealed_in_turn  # noqa: E402
from tests.checker.quantisers import FP8, dequantise  # noqa: E402
from weighbridge.checker import WeightChecker  # noqa: E402
from weighbridge.checker.model.seal.record import SEALS, seal_of  # noqa: E402
from weighbridge.checker.preparation import prepare  # noqa: E402

LLAMA_70B = {"qkv": (10240, 8192), "out": (8192, 8192), "gate_up": (57344, 8192), "down": (8192, 28672)}
DEEPSEEK_EXPERTS = {"w13": (256, 512, 7168), "w2": (256, 7168, 256)}
"""One rank's of eight."""
LAYER_BYTES = 2 << 30
"""More than a layer of any of the models takes."""
SGLANG_CHUNK = 64 << 20


def in_transposed_fp8(weight):
    scales = weight.abs().amax(dim=1, keepdim=True) / 448
    return {"weight": (weight / scales).to(FP8).T, "weight_scale": scales.T}


MODELS = [
    ("bf16", LLAMA_70B, common.in_bf16, 80),
    ("block FP8", LLAMA_70B, common.in_block_fp8, 80),
    ("block FP8 experts", DEEPSEEK_EXPERTS, common.in_block_fp8, 80),
    ("transposed FP8", LLAMA_70B, in_transposed_fp8, None),
    ("MXFP4", LLAMA_70B, common.in_mxfp4, None),
]


def sglangs_way(layer):
    """It keeps a copy on the host. A compare brings that back in chunks, dequantises both, and subtracts in float32.

    SGLang dequantises in a kernel of its own, where this takes a few torch ops, and works out a tolerance besides.
    """

    def chunks(module):
        weight, scales = module.weight.detach(), getattr(module, "weight_scale_inv", None)
        if scales is None:
            return [(part,) for part in weight.flatten().split(SGLANG_CHUNK)]
        rows = max(1, SGLANG_CHUNK // weight.shape[-1] // 128)
        stacks = zip(*(one.detach().reshape(-1, *one.shape[-2:]) for one in (weight, scales)), strict=True)
        return [part for codes, grid in stacks for part in zip(codes.split(128 * rows), grid.split(rows), strict=True)]

    def values(parts):
        return (dequantise(*parts).bfloat16() if len(parts) > 1 else parts[0]).float()

    live = [parts for module in layer.values() for parts in chunks(module)]
    kept = [[part.to("cpu", copy=True) for part in parts] for parts in live]

    def compare():
        for now, before in zip(live, kept, strict=True):
            assert ((values(now) - values([part.to(now[0].device) for part in before])).abs() == 0).all()

    return compare


def sealing_seconds(model, device):
    """What a plugin's seals add to a step that shuffles the rows of each matrix."""

    def shuffle(module):
        module.weight.data = module.weight.data.view(torch.uint8).roll(3, -2).view(module.weight.dtype)
        torch.get_device_module(device).synchronize()

    modules = [module for layer in model for module in layer.values() if module.weight.dim() > 1]
    SEALS.clear()
    added = sealed_in_turn(model, modules, shuffle)
    assert all(seal and "weight" in seal.outputs and not seal.faults for seal in map(seal_of, modules))
    return added


def figures_of(name, model, target, device):
    checker, size = WeightChecker(model), common.size_of(model)
    checker.snapshot()
    held = (one.detach() if one.is_contiguous() else one.detach().T for one in model.parameters())
    words = [one.flatten().view(torch.int64) for one in held]
    compare, bare, snapshot = common.best_of(
        7, common.passing(checker), lambda: torch.stack([one.sum() for one in words]).cpu(), checker.snapshot
    )
    rates = (
        f"compare {size / compare / 1e9:.1f}, bare read {size / bare / 1e9:.1f}, snapshot {size / snapshot / 1e9:.1f}"
    )
    figures = [f"{name}, {size / common.MIB:,.0f} MiB, GB/s: {rates}"]
    if target:
        (theirs,) = common.best_of(2, sglangs_way(model[0]))
        figures[0] += f", SGLang's way on one layer {common.size_of(model[0]) / theirs / 1e9:.2f}"
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        common.passing(checker)()
        extra = (torch.cuda.max_memory_allocated() - before) / common.MIB
        figures.append(("compare, extra memory", extra, " MiB", "<", 64))
    if target:
        sealing = min(sealing_seconds(model, device) for _ in range(3))
        figures[0] += f"; a plugin's seals add {sealing * 1e3:.0f} ms"
        figures.append(("compare, share of a bare read", 100 * bare / compare, "%", ">=", target))
        figures.append(("snapshot, against compare", snapshot / compare, "x", "<=", 4))
        figures.append(("a plugin's seals, against compare", sealing / compare, "x", "<=", 3))
    return figures if device.type == "cuda" else figures[:1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--layers", type=int, help="of about 1.6 GiB; by default, what half of the free memory holds")
    parser.add_argument("--shrink", type=int, default=1, help="divides the rows, or the experts, by this")
    options, began = parser.parse_args(), time.perf_counter()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.exit(2, "no CUDA device: nothing was tested or measured\n")
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    print(torch.cuda.get_device_name(device) if on_gpu else "a rehearsal on the CPU, with no targets")
    prepare(device)
    print(f"torch {torch.__version__}; the kernels were ready after {time.perf_counter() - began:.0f} s", flush=True)

    tests = [str(ROOT / "tests/kernels/test_gpu.py"), "-m", "gpu" if on_gpu else "not gpu"]
    all_met = pytest.main([*tests, "-q", "--noconftest", "-p", "no:cacheprovider"]) == 0
    layers = options.layers or (max(1, torch.cuda.mem_get_info()[0] // 2 // LAYER_BYTES) if on_gpu else 1)
    for name, shapes, tensors_of, target in MODELS:
        shrunk = {key: (shape[0] // options.shrink, *shape[1:]) for key, shape in shapes.items()}
        all_met &= common.show(figures_of(name, common.model_of(layers, tensors_of, shrunk, device), target, device))
        sys.stdout.flush()
        gc.collect()  # The next model needs the memory.
    all_met &= common.show([("all of it", (time.perf_counter() - began) / 60, " minutes", "<", 8)])
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
