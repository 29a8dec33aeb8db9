"""Today's checker beside the first release's, each in a process of its own, taking turns.

    python benchmarks/release.py

Needs a clone with its history, and 3 GiB of memory. Exits 1 if a target is missed.
"""

import io
import multiprocessing
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

RELEASE = "1bbe910"
ROUNDS = 9
NO_SLOWER = 1.05
"""Where both read at the speed of memory, the ratio falls on either side of 1 by a few hundredths."""


def small_tensors(folder):
    import torch
    from torch import nn

    from tests.checker.quantisers import holder, normal
    from weighbridge.checker import WeightChecker

    template = normal(64, 64, dtype=torch.bfloat16)
    layers = (nn.ModuleDict({f"proj_{at}": holder(weight=template.clone()) for at in range(10)}) for _ in range(1000))
    checker, calls = WeightChecker(nn.ModuleDict({"layers": nn.ModuleList(layers)})), iter(range(1000))

    def skipping(fresh):
        # Half are wildcards, and every fourth matches one tensor. A new first one defeats whatever is remembered.
        forms = ("layers.{}.proj_3.weight", "layers.{}.mlp.experts.", "layers.{}.*.lora_?", "*.experts.{}.*_proj.*")
        patterns = [forms[at % 4].format(at // 4) for at in range(1, 1024)]
        return checker.compare(skip=[f"absent{next(calls) * fresh}", *patterns])

    return {
        "snapshot": checker.snapshot,
        "compare": checker.compare,
        "skipping": lambda: skipping(False),
        "skipping anew": lambda: skipping(True),
    }


def checks_of(build):
    def actions(folder):
        from benchmarks import verify
        from weighbridge.checker import WeightChecker

        model, stored = build(verify)
        manifest = verify.manifest_of_checkpoint(verify.write(stored, Path(folder) / "model.safetensors"))
        checker = WeightChecker(model)
        checker.snapshot()
        return {"compare": checker.compare, "verify": lambda: checker.verify(manifest)}

    return actions


MODELS = {
    "10,000 small tensors": small_tensors,
    "Qwen3-1.7B layers": checks_of(lambda shapes: shapes.dense(4, 2048, 16, 8, 128, 6144)),
    "Qwen3-30B-A3B experts": checks_of(lambda shapes: shapes.mixture(2, 24, 2048, 768)),
    "SmolLM2-135M": checks_of(lambda shapes: shapes.dense(30, 576, 9, 3, 64, 1536, 49152)),
}


def contend(pipe, source):
    sys.path.insert(0, str(source / "daemon"))
    from benchmarks.checker_common import seconds
    from weighbridge import checker

    assert Path(checker.__file__).is_relative_to(source)
    with tempfile.TemporaryDirectory() as folder:
        while request := pipe.recv():
            if request in MODELS:
                actions = MODELS[request](folder)
                firsts = list(actions.values())[: None if source == ROOT else 2]  # The release is slow to skip.
                pipe.send(all(getattr(action(), "ok", True) for action in firsts))
            else:
                pipe.send(seconds(actions[request]))


def ask(pipe, request):
    pipe.send(request)
    return pipe.recv()


def figures(pipes):
    def best(*names):
        """By name, the release's time and today's."""
        rounds = [[[ask(pipe, name) for pipe in pipes] for name in names] for _ in range(ROUNDS)]
        return [[min(one[at][side] for one in rounds) for side in range(2)] for at in range(2)]

    def row(what, then, now, target):
        return f"{what}, {now * 1e3:.1f} ms against {then * 1e3:.1f}", now / then, "x", "<", target

    for model in MODELS:
        assert all(ask(pipe, model) for pipe in pipes), "a check did not pass"
        yield model
        if MODELS[model] is small_tensors:
            snapshot, compare = best("snapshot", "compare")
            yield row("snapshot", *snapshot, NO_SLOWER)
            yield row("compare", *compare, 0.333)
            for name, what in (("skipping", "1,024 skip patterns"), ("skipping anew", "the same, never seen before")):
                plain, skipping = map(
                    min, zip(*((ask(pipes[1], "compare"), ask(pipes[1], name)) for _ in range(ROUNDS)), strict=True)
                )
                yield row(f"{what}, beside today's compare", plain, skipping, 2)
        else:
            for name, times in zip(("compare", "verify"), best("compare", "verify"), strict=True):
                yield row(name, *times, NO_SLOWER)


def main():
    from benchmarks.checker_common import show

    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE, "daemon"], cwd=ROOT, check=True, capture_output=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        ends = [context.Pipe() for _ in range(2)]
        for (_, end), source in zip(ends, (Path(folder), ROOT), strict=True):
            context.Process(target=contend, args=(end, source), daemon=True).start()
            end.close()  # Or a process that died would be waited for.
        met = show(figures([pipe for pipe, _ in ends]))
        for pipe, _ in ends:
            pipe.send(None)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
