"""What is asked of an accelerator, and when. None of it needs one."""

import ctypes
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.checker.helpers import causes, snapshotted
from tests.checker.quantisers import block_fp8, dequantise, holder, normal, pack_ue8m0
from tests.kernels import kernel_cases
from tests.seal.plugin import post_process, stack_of
from tests.support.device_mixing import pretending, put_on_gpu
from weighbridge.checker import WeightChecker, pauses
from weighbridge.checker.fingerprint import devices
from weighbridge.checker.fingerprint.devices import known_answers, mapped, queue, reference
from weighbridge.checker.fingerprint.devices.cuda import tiles
from weighbridge.checker.fingerprint.devices.cuda.tiles import Variant
from weighbridge.checker.fingerprint.devices.reads import BitsRead
from weighbridge.checker.fingerprint.tensors import Batch, Piece, band_sums
from weighbridge.checker.model.seal.record import seal_of

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")


@pytest.fixture
def launches(monkeypatch):
    """Takes CPU tensors down the path of an accelerator's, and lists the reads of each call of its kernel."""
    calls = []

    def kernel(reads, out, base):
        calls.append(list(reads))
        reference.run(reads, out, base)

    monkeypatch.setattr(devices, "kernel_for", lambda device: kernel)
    monkeypatch.setattr(Batch, "on_host", lambda self, tensor: False)
    return calls


def child(*arguments):
    ran = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-4000:] + ran.stderr[-4000:]
    return ran.stdout


@pytest.mark.parametrize(
    ("view", "variant", "lanes"),
    [
        (lambda t: t.view(-1, 4096), Variant.ROWS, 32),
        (lambda t: t.view(-1, 64), Variant.ROWS, 8),
        (lambda t: t.view(-1, 8), Variant.ROWS, 1),
        (lambda t: t.view(-1, 4096)[:, :320], Variant.ROWS, 8),
        (lambda t: t.view(-1, 4096).T, Variant.COLUMNS, 32),
        (lambda t: t[:4096, None], Variant.COLUMNS, 32),
        (lambda t: t.view(-1, 4096)[:, 1:], Variant.STRIDED, 128),
        (lambda t: t.view(-1, 4096)[:, 1:].T, Variant.STRIDED, 8),
    ],
)
def test_each_layout_gets_the_kernel_and_the_strip_that_suit_it(view, variant, lanes, launches):
    band_sums([Piece(view(torch.zeros(1 << 18, dtype=torch.bfloat16)))])
    plan = tiles.plan(launches[0], 0)
    assert ([one.variant for one in plan.launches], 1 << plan.table[tiles.LANE_SHIFT]) == ([variant], lanes)


def test_the_known_answers_take_every_branch_of_every_kernel():
    plan, taken = tiles.plan(known_answers.reads_on(CPU), 0), {}
    for one in plan.launches:
        tasks = plan.table[one.start :][: one.tasks * tiles.TASK_INTEGERS].reshape(one.tasks, -1)
        is_plain = one.variant <= Variant.STRIDED
        taken[one.variant] = len(set(tasks[:, tiles.WIDTH] if is_plain else plan.table[tasks[:, tiles.CODED] + 1]))
    assert taken == dict(zip(Variant, (3, 3, 4, 2, 2, 1), strict=True))


@pytest.mark.slow
def test_a_kernel_that_leaves_out_any_one_known_case_is_not_trusted():
    for at in range(len(known_answers.reads_on(CPU))):

        def kernel(reads, out, base, at=at):
            reference.run([*reads[:at], *reads[at + 1 :]], out, base)

        assert not known_answers.gives_known_answers(kernel, CPU)


@pytest.mark.parametrize("kernel", [reference.run, devices.through_host], ids=["torch", "through the host"])
def test_the_slower_kernels_agree_with_the_cpus(kernel, monkeypatch):
    expected = kernel_cases.answers("cpu")
    monkeypatch.setattr(devices, "kernel_for", lambda device: kernel)
    monkeypatch.setattr(Batch, "on_host", lambda self, tensor: False)
    assert kernel_cases.answers("cpu") == expected


def test_a_check_is_one_batch_unless_an_engine_waits(launches, monkeypatch):
    monkeypatch.setattr(queue, "SLICE_BYTES", 1000)
    checker = snapshotted(holder(**{f"w{index}": normal(8, 16) for index in range(6)}))
    launches.clear()
    assert checker.compare().ok and [len(reads) for reads in launches] == [6]
    launches.clear()
    slicer = mock.MagicMock(guards=[])
    with mock.patch.object(pauses, "SLICER", SimpleNamespace(get=lambda: slicer)):
        band_sums(Piece(normal(8, 16)) for _ in range(5))
    assert [len(reads) for reads in launches] == [2, 2, 1]


def test_a_scrub_leaves_nothing_unread_when_it_gives_the_engine_back(launches):
    scrubber = WeightChecker(holder(**{f"w{index}": normal(8, 16) for index in range(6)})).scrubber()
    launches.clear()
    with mock.patch.object(queue.DeviceQueue, "add", autospec=True, side_effect=queue.DeviceQueue.add) as added:
        while scrubber.step(0) is None:
            assert sum(map(len, launches)) == added.call_count
    assert added.call_count == 6
    launches.clear()
    assert scrubber.step(10).ok and len(launches) == 1


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("packed", [False, True])
def test_launches_and_waits_do_not_grow_with_the_model(packed):
    from tests.kernels.deepseek import counted, deepseek_v3

    counts = []
    for layers in (4, 6):
        checker = WeightChecker(deepseek_v3(layers, packed=packed))
        snapshot, compare = counted(checker.snapshot), counted(checker.compare)
        assert sum(bool(record.encoding) for record in snapshot.result.records.values()) == 6 * layers
        assert compare.result.ok and (snapshot.waits, compare.waits) == (1, 1)
        assert snapshot.result.bytes <= compare.bytes <= snapshot.bytes < 1.2 * snapshot.result.bytes
        counts.append((snapshot.launches, compare.launches))
    assert counts[0] == counts[1]


@pytest.fixture
def driver(monkeypatch):
    """Answers as cuPointerGetAttribute is documented to, through its C signature."""
    state = SimpleNamespace(unmapped=set(), status=0)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int, ctypes.c_uint64)
    def get_attribute(answer, attribute, address):
        answer[0] = attribute == 13 and address not in state.unmapped
        return state.status

    monkeypatch.setattr(mapped, "load_driver", lambda: SimpleNamespace(cuPointerGetAttribute=get_attribute))
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    state.asker = mapped._asker.__wrapped__
    return state


def test_unmapped_memory_is_never_read_even_if_nothing_else_has_moved(driver):
    model, addresses = holder(awake=normal(4, 4), asleep=normal(4, 8)), []

    def kernel(reads, out, base):
        addresses.extend(read.job.address for read in reads if isinstance(read, BitsRead))
        with torch._C.DisableTorchFunction():
            reference.run(reads, out, base)

    with pretending(kernel), mock.patch.object(mapped, "_asker", driver.asker):
        checker = snapshotted(model)
        assert checker.compare().ok
        addresses.clear()
        driver.unmapped.add(model.asleep.data_ptr())
        report = checker.compare()
        assert causes(report) == {"asleep": "missing"} and "unmapped" in report.findings[0].detail
        assert addresses == [model.awake.data_ptr()]
        driver.unmapped.clear()
        assert checker.compare().ok


def test_a_driver_that_disowns_good_memory_is_not_asked_again(driver):
    assert driver.asker(CPU) is not None
    driver.status = 1
    assert driver.asker(CPU) is None


@pytest.mark.slow
def test_checks_mix_no_devices():
    files = [f"tests/checker/test_{name}.py" for name in ("compare", "reset", "rounding", "copies")]
    files += ["tests/verify/test_encodings.py", "tests/verify/test_values.py", "tests/seal/test_sealing.py"]
    child("-m", "pytest", "-q", "-p", "tests.support.device_mixing", "-p", "no:cacheprovider", *files)


def test_a_plugin_seals_each_module_on_its_device_with_a_few_waits():
    def requantise(module):
        codes, scales = block_fp8(dequantise(module.weight.data, module.weight_scale_inv.data), power_of_two=True)
        module.weight.data, module.weight_scale_inv = codes, torch.nn.Parameter(pack_ue8m0(scales, 512), False)
        for parameter in module.parameters():
            put_on_gpu(parameter)

    codes, scales = block_fp8(normal(512, 512))
    modules = [holder(weight=codes.clone(), weight_scale_inv=scales.clone()) for _ in range(3)]
    for parameter in (model := stack_of(modules)).parameters():
        put_on_gpu(parameter)
    with pretending(counting=True) as seen:
        post_process(model, [requantise] * 3)
    assert all(seal.outputs and seal.plain and not seal.faults for seal in map(seal_of, modules))
    assert not seen.refused and 0 < seen.waits.total() <= 3 * 11 and 0 < seen.launches.total() <= 3 * 56


def test_the_pretend_device_refuses_what_cuda_would(monkeypatch):
    monkeypatch.setattr(Batch, "on_host", lambda self, tensor: True)
    with pretending() as seen:
        snapshotted(holder(**kernel_cases.layers(8, 128)["block"]))
    assert list(seen.refused) == ["a device's pointer in the CPU's kernel"]


NOTHING_COMPILES = """
import gc, pathlib, sys, numba, torch
from tests.verify import engine
from tests.verify.test_encodings import quantised_online
from weighbridge.agent.warm_up import prepare_kernels
from weighbridge.checker import WeightChecker
from weighbridge.checker.verify import Manifest
from weighbridge.trainer import manifest_of

def ready():
    kernels = [one for one in gc.get_objects() if type(one) is numba.core.registry.CPUDispatcher]
    return {(one.__name__, str(kind)) for one in kernels for kind in one.signatures}

tensors, folder = engine.weights(), pathlib.Path(sys.argv[1])
(rank,) = quantised_online(tensors, True)
manifest = Manifest.load(folder / "manifest")
checker = WeightChecker(rank.models)
assert not ready()
prepare_kernels(checker)
before = ready()
checker.snapshot(values=True)
rank["model.layers.0.mlp.down_proj.weight_scale"].mul_(1.5)
assert not checker.compare(allow_quant_error=True).ok
assert engine.surveys([rank], manifest, folder)[0].report.findings
manifest_of(tensors | {"wide": torch.ones(3), "codes": torch.ones(2, 2).to(engine.FP8)})
assert ready() == before, ready() - before
"""


@pytest.mark.slow
def test_no_kernel_compiles_or_loads_after_an_agent_has_started(tmp_path):
    from tests.verify import engine

    engine.manifest_of_checkpoint(engine.saved(engine.weights(), tmp_path)).save(tmp_path / "manifest")
    child("-c", NOTHING_COMPILES, str(tmp_path))


WITH_LITTLE_INSTALLED = """
import runpy, sys
for name in "grpc huggingface_hub hypothesis msgspec psutil rich safetensors scipy transformers typer".split():
    sys.modules[name] = None
sys.argv[1:] = ["--device", "cpu", "--layers", "1", "--shrink", "64"]
runpy.run_path("benchmarks/checker_cuda.py", run_name="__main__")
"""


@pytest.mark.slow
def test_the_command_for_a_gpu_runs_on_the_cpu_without_the_products_other_dependencies(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    printed = child("-c", WITH_LITTLE_INSTALLED)
    assert " passed" in printed and "SGLang's way" in printed and "seals add" in printed and "rehearsal" in printed
