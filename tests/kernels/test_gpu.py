"""These need only torch, Triton, numba and pytest. `python benchmarks/checker_cuda.py` runs them.

Most also run on the CPU, down the code path of an accelerator, so that the tests themselves stay right.
"""

import ctypes
import math
import warnings

import numpy as np
import pytest
import torch

from tests.checker.helpers import causes, snapshotted
from tests.checker.quantisers import block_fp8, dequantise, halvable, holder, mxfp4, normal, pack_ue8m0
from tests.kernels import kernel_cases
from tests.seal.helpers import seals
from weighbridge.checker import sealing
from weighbridge.checker.fingerprint import devices
from weighbridge.checker.fingerprint.cpu import samples
from weighbridge.checker.fingerprint.devices import mapped
from weighbridge.checker.fingerprint.finite import limit_of, matrices_that_reach
from weighbridge.checker.fingerprint.tensors import Batch, fingerprint
from weighbridge.checker.model.seal.record import seal_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=[pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda]), "cpu"])
def device(request):
    return request.param


@pytest.fixture
def as_accelerator(device, monkeypatch):
    def begin():
        if device == "cpu":
            monkeypatch.setattr(Batch, "on_host", lambda self, tensor: False)

    return begin


def model_on(device):
    codes, scales = block_fp8(normal(200, 320), power_of_two=True)
    model = holder(dense=normal(64, 4096, dtype=torch.bfloat16), weight=halvable(codes), weight_scale_inv=scales)
    model.packed = holder(weight=codes, weight_scale_inv=pack_ue8m0(scales, 200))
    model.packed.weight_block_size = [128, 128]
    model.experts = holder(**dict(zip(("w2_weight", "w2_weight_scale"), mxfp4(normal(3, 8, 64)), strict=True)))
    model.register_buffer("rope", normal(16, 8), persistent=False)
    return model.to(device)


def test_fingerprints_are_those_of_the_cpu(device, as_accelerator):
    size = {"rows": 1160, "cols": 2944} if device == "cuda" else {}
    expected = kernel_cases.answers("cpu", **size), snapshotted(model_on("cpu")).snapshots["default"].records
    as_accelerator()
    assert kernel_cases.answers(device, **size) == expected[0]
    for key, record in snapshotted(model_on(device)).snapshots["default"].records.items():
        assert record.sums.tolist() == expected[1][key].sums.tolist()
        assert (
            not record.encoding or record.encoding.value_sums.tolist() == expected[1][key].encoding.value_sums.tolist()
        )


def test_a_seals_samples_are_those_of_the_cpu(device):
    for weight, there in zip(*(kernel_cases.weights(one).values() for one in ("cpu", device)), strict=True):
        if weight.is_rounded_into:
            here, away = (samples.Lattice(one.coded(), np.array([0, 5]), 15) for one in (weight, there))
            assert np.array_equal(*(samples.take(one.points(), math.inf)[0] for one in (here, away.gathered())))


@pytest.mark.parametrize("gain", [1, 4])
def test_a_seal_is_that_of_the_cpu(gain, device, as_accelerator):
    codes, scales = block_fp8(normal(512, 640))
    new_codes, new_scales = block_fp8(dequantise(codes, scales), power_of_two=True)

    def sealed_on(place):
        model = holder(weight=codes.to(place), weight_scale_inv=scales.to(place))
        with sealing(model):
            model.weight.data = new_codes.to(place)
            model.weight_scale_inv = torch.nn.Parameter(pack_ue8m0(new_scales * gain, 512).to(place), False)
        assert [str(fault.cause) for fault in seal_of(model).faults] == ([] if gain == 1 else ["scale_changed"])
        assert seal_of(model).outputs.keys() == {"weight", "weight_scale_inv"}
        return seals(model)

    expected = sealed_on("cpu")
    as_accelerator()
    assert sealed_on(device) == expected


def test_a_lone_nan_is_found_wherever_it_lies(device, as_accelerator):
    as_accelerator()
    for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64):
        values = torch.ones(50, 33, 48)
        values.view(50, -1)[range(0, 50, 2), range(0, 1584, 65)] = math.nan
        stack = values.to(dtype).to(device)
        for view in (stack, stack.mT, stack[..., :47]):
            assert matrices_that_reach(limit_of(dtype), view, stacked=True).tolist() == [True, False] * 25


def test_reset_restore_and_causes(device, as_accelerator):
    as_accelerator()
    checker = snapshotted(model := model_on(device), values=True)
    checker.reset_tensors()
    assert set(causes(checker.compare()).values()) == {"never_written"}
    checker.restore()
    assert checker.compare().findings == []
    model.weight.data.copy_(model.weight.float() / 2)
    model.weight_scale_inv.data.mul_(2)
    model.dense.data[9, 9] += 1
    model.rope.zero_()
    assert causes(checker.compare()) == {"weight": "reencoded", "dense": "changed", "rope": "zeroed"}
    checker.restore()
    model.weight_scale_inv.data.mul_(1.1)
    assert causes(checker.compare(allow_quant_error=True)) == {"weight_scale_inv": "scale_changed"}


def test_a_check_brings_one_small_tensor_to_the_host(device, as_accelerator, monkeypatch):
    as_accelerator()
    checker = snapshotted(model_on(device))
    fetched, fetch = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetched.append(tensor.dtype) or fetch(tensor))
    checker.snapshot()
    assert checker.compare().ok
    assert fetched == [torch.int64] * 2


@pytest.mark.gpu
@needs_cuda
def test_triton_passes_its_known_answers():
    assert devices.kernel_for(torch.device("cuda", 0)).__module__.endswith("cuda.launch")


@pytest.mark.gpu
@needs_cuda
def test_a_check_waits_for_the_device_once():
    checker = snapshotted(model_on("cuda"))
    for check in (checker.snapshot, checker.compare):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                check()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.gpu
@needs_cuda
def test_no_shape_compiles_another_kernel(monkeypatch):
    import triton

    devices.kernel_for(torch.device("cuda", 0))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **facts: compiled.append(facts["repr"]))
    kernel_cases.answers("cuda", rows=24, cols=384)
    assert snapshotted(model_on("cuda")).compare().ok
    assert compiled == []


@pytest.mark.gpu
@needs_cuda
def test_a_tensor_beyond_four_gibibytes_is_read_to_its_end():
    tensor = torch.zeros(9 << 14, 1 << 15, dtype=torch.uint8, device="cuda")
    tensor[-1, -1] = 7
    rows, cols, seven = *tensor.shape, torch.tensor([7], dtype=torch.uint8)
    assert fingerprint(tensor) == fingerprint(tensor[:, 1:], 0, 1) == fingerprint(seven, rows - 1, cols - 1)
    assert fingerprint(tensor.T) == fingerprint(seven, cols - 1, rows - 1)


@pytest.mark.gpu
@needs_cuda
def test_the_driver_tells_reserved_addresses_from_memory():
    """An engine that sleeps keeps its addresses reserved in just this way."""
    tensor, address, size = torch.ones(8, device="cuda"), ctypes.c_uint64(), ctypes.c_size_t(2 << 20)
    driver, none = mapped.load_driver(), ctypes.c_uint64(0)
    assert driver.cuMemAddressReserve(ctypes.byref(address), size, none, none, none) == 0
    try:
        assert mapped._asker(tensor.device)(address.value) and not mapped.is_unmapped(tensor)
    finally:
        driver.cuMemAddressFree(address, size)
