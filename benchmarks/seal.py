"""What the seal adds to a load, beside a compare of the same model.

    python benchmarks/seal.py

Needs 6 GiB of memory and 2 GiB in the temporary folder. Exits 1 if a target is missed.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import nn

from benchmarks.seal_common import sealed_in_turn
from benchmarks.verify import MIB, Table, dense, mixture, seconds
from tests.support.pretend_gpu import checkpoints
from tests.support.pretend_gpu.process import PretendGpu
from weighbridge.checker import WeightChecker, sealing
from weighbridge.checker.model.seal import hooks
from weighbridge.checker.model.seal.record import SEALS, seal_of
from weighbridge.checker.preparation import prepare

ROUNDS = 5
FP8 = torch.float8_e4m3fn


def matrices(model):
    named = ((module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False))
    return [(module, name) for module, name in named if name.endswith("weight") and getattr(module, name).dim() > 1]


def put(module, name, tensor):
    setattr(module, name, nn.Parameter(tensor, requires_grad=False))


def quantise(module, name, values, power_of_two=False):
    blocks = values.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax(dim=(-3, -1), keepdim=True).float() / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    put(module, name, (blocks / scales).to(FP8).view(values.shape))
    put(module, f"{name}_scale_inv", scales.squeeze(-1).squeeze(-2))


def to_fp8(model):
    for module, name in matrices(model):
        if getattr(module, name).shape[-2] > 1:
            quantise(module, name, getattr(module, name).data)
    return model


def shuffle(model):
    for module, name in matrices(model):
        put(module, name, getattr(module, name).roll(3, -2))


def qwen_layers():
    """Two of Qwen3-8B's."""
    return dense(2, 4096, 32, 8, 128, 12288)[0]


def qwen_experts():
    """Two layers of Qwen3-30B-A3B, as one of four ranks holds them."""
    return mixture(2, 32, 2048, 768)[0]


def requantise(model):
    for module, name in matrices(model):
        scales = getattr(module, f"{name}_scale_inv").repeat_interleave(128, -2).repeat_interleave(128, -1)
        quantise(module, name, getattr(module, name).float() * scales, power_of_two=True)


def around_all(model, step):
    """The seconds that `sealing` adds."""
    seal = sealing(model)
    before = seconds(seal.__enter__)
    step(model)
    return before + seconds(lambda: seal.__exit__(None, None, None))


def around_each(model, step):
    return sealed_in_turn(model, list(dict(matrices(model))), step)


def kept_bytes(model):
    seals = list(filter(None, map(seal_of, model.modules())))
    assert len(seals) >= len(dict(matrices(model))) and not any(seal.faults for seal in seals)
    copies = (one.tensor for seal in seals for weight in seal.weights for one in weight.tensors.values())
    inputs = (one.sums for seal in seals for found in seal.inputs.values() for one in found)
    outputs = (array for seal in seals for one in seal.outputs.values() for array in (one.sums, one.probe))
    return sum(one.nbytes for one in (*inputs, *outputs, *(copy for copy in copies if not copy.is_meta)))


def add_row(table, what, times):
    compare, added = map(min, zip(*times, strict=True))
    figure = f"{added / compare:.2f}x ({added * 1e3:.0f} ms, {compare * 1e3:.0f} ms)"
    table.row(what, figure, "<= 3x", added <= 3 * compare)


def measure(table, name, model, step):
    """The compare is of the weights as they are loaded."""
    loaded = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    checker, rounds = WeightChecker(model), {around_all: [], around_each: []}
    size = checker.snapshot().bytes
    for way in [*rounds] * ROUNDS:
        for module in model.modules():
            SEALS.pop(module, None)
            for leaf in list(module._parameters):
                del module._parameters[leaf]
        for key, tensor in loaded.items():
            path, _, leaf = key.rpartition(".")
            put(model.get_submodule(path), leaf, tensor.clone())
        checker.snapshot()
        rounds[way].append((seconds(checker.compare), way(model, step)))
    print(f"{name}, {size // MIB} MiB")
    for what, times in zip(("sealing()", "a plugin's seals"), rounds.values(), strict=True):
        add_row(table, f"  {what} / compare", times)
    kept = kept_bytes(model)
    table.row("  host memory that the seal keeps", f"{kept / 1024:.0f} KiB", "< 1%", kept < size / 100)


def timed_seals(loaded=None):
    """Returns a list that gains the seconds that the plugin's seals add, with their search for modules.

    Only SGLang sees the pretence. `loaded` gains each module's parameters as they first went into the step.
    """
    around, added = hooks._around_step, []

    def timed(step, method, module):
        def pretended():
            with pretence:
                step()

        with torch.overrides._pop_mode_temporarily() as pretence:
            if loaded is not None and module not in loaded:
                held = module.named_parameters(recurse=False)
                loaded[module] = [(name, one, one.data.clone(), dict(vars(one))) for name, one in held]
            added.append(seconds(lambda: around(lambda: added.append(-seconds(pretended)), method, module)))

    def counted(function):
        return lambda *args: added.append(seconds(lambda: function(*args)))

    hooks._around_step = timed
    hooks._enlist, hooks._settle_provisional = counted(hooks._enlist), counted(hooks._settle_provisional)
    return added


def beside_a_compare(rank, added):
    """The seconds of a compare, those that the seals added, and those that they left to their first use."""
    with torch.overrides._pop_mode_temporarily():
        later = seconds(lambda: list(map(seal_of, rank.model.modules())))
        rank.checker.snapshot()
        return seconds(rank.checker.compare), sum(added), later


def first_load_by_sglang(rank):
    """The kernels are loaded first. An agent loads them when it starts, with or without a seal."""
    with torch.overrides._pop_mode_temporarily():
        prepare(torch.device("cpu"))
    added = timed_seals()
    rank.load()
    return beside_a_compare(rank, added)


def updates_by_sglang(rank):
    """Each puts the checkpoint's tensors back, and has SGLang post-process them."""
    loaded, times = {}, []
    added = timed_seals(loaded)
    rank.load()
    for _ in range(ROUNDS):
        added.clear()
        hooks.note_load(rank.model)
        for module, parameters in loaded.items():
            for name, parameter, data, flags in parameters:
                parameter.data, parameter.__dict__, module._parameters[name] = data.clone(), dict(flags), parameter
        for module in loaded:
            module.quant_method.process_weights_after_loading(module)
        times.append(beside_a_compare(rank, added))
    assert not any(seal_of(module).faults for module in loaded)
    return times


def measure_sglang(table):
    print("SGLang's own loader, on a pretended B200, with one thread")
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    whole = {"vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": True}
    gpu = PretendGpu(100)
    try:
        for name, case, sizes, others in (
            ("Qwen3-8B layers in FP8, requantised to UE8M0", "qwen3-fp8", (2, 4096, 32, 8, 12288), {}),
            ("Qwen3-1.7B layers in bf16, left as they are", "qwen3-bf16", (8, 2048, 16, 8, 6144), {}),
            ("Qwen3-1.7B layers in FP8, requantised to UE8M0", "qwen3-fp8", (8, 2048, 16, 8, 6144), {}),
            ("All of Qwen3-0.6B in FP8, requantised to UE8M0", "qwen3-fp8", (28, 1024, 16, 8, 3072), whole),
        ):
            with tempfile.TemporaryDirectory() as folder:
                checkpoints.make(case, folder, **dict(zip(names, sizes, strict=True)), **others)
                loads = [gpu.run(first_load_by_sglang, folder)[0] for _ in range(ROUNDS)]
                (updates,) = gpu.run(updates_by_sglang, folder)
            print(f"  {name}")
            for what, times in (("a process's first load", loads), ("an update", updates)):
                later = min(one[2] for one in times) * 1e3
                add_row(
                    table, f"    {what}, which leaves {later:.0f} ms to the first check", [one[:2] for one in times]
                )
    finally:
        gpu.close()


def main():
    table = Table()
    print(f"{torch.get_num_threads()} threads")
    measure(table, "bf16 layers, left as they are", qwen_layers(), lambda model: None)
    measure(table, "bf16 layers, quantised to FP8", qwen_layers(), to_fp8)
    measure(table, "bf16 experts, shuffled", qwen_experts(), shuffle)
    measure(table, "FP8 experts, requantised", to_fp8(qwen_experts()), requantise)
    small = dense(8, 2048, 16, 8, 128, 6144)[0]
    measure(table, "Qwen3-1.7B layers, to FP8", small, to_fp8)
    measure_sglang(table)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
