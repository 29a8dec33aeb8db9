"""Run by test_triton.py in a process of its own, since Triton reads TRITON_INTERPRET when a kernel is defined."""

import math
import sys
from unittest import mock

import torch

from tests.checker.helpers import causes, snapshotted
from tests.checker.quantisers import block_fp8, halvable, holder, normal
from tests.kernels import kernel_cases
from tests.kernels.compiled import compiled
from weighbridge.checker.fingerprint import devices
from weighbridge.checker.fingerprint.devices.cuda import launch
from weighbridge.checker.fingerprint.devices.cuda.tiles import Variant
from weighbridge.checker.fingerprint.tensors import Batch


def interpret():
    assert devices.choose(torch.device("cpu"), lambda: launch.run) is launch.run
    codes, scales = block_fp8(normal(72, 256), (16, 64), power_of_two=True)
    model = holder(weight=halvable(codes), weight_scale_inv=scales)
    model.weight_block_size = [16, 64]
    model.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
    expected, on_host = kernel_cases.answers("cpu"), snapshotted(model)
    with (
        mock.patch.object(devices, "kernel_for", lambda device: launch.run),
        mock.patch.object(Batch, "on_host", lambda self, tensor: False),
    ):
        assert kernel_cases.answers("cpu") == expected
        assert snapshotted(model).snapshots["default"].to_document() == on_host.snapshots["default"].to_document()
        model.weight.data.copy_(model.weight.float() / 2)
        model.weight_scale_inv.data.mul_(2)
        assert causes(on_host.compare()) == {"weight": "reencoded"}

        # The top code is a NaN, and must not pass for the number that its bits would otherwise make.
        model.weight.data[0, :64], model.weight_scale_inv.data[0, 0] = 240, 2
        checker = snapshotted(model)
        model.weight.data[:16, :64] = model.weight[:16, :64].float() * 2
        model.weight.data.view(torch.uint8)[0, :64], model.weight_scale_inv.data[0, 0] = 0x7F, 1
        assert not checker.compare().ok


def compile_for(capability):
    for variant in Variant:
        built = compiled(variant, int(capability))
        assert f".target sm_{capability}" in built.ptx
        assert not built.spilled_bytes, variant
        assert built.loops or variant in (Variant.STRIDED, Variant.ANY_CODES), "loads should be 16 bytes wide"
        assert "fma.rn.f32" not in built.ptx and ".ftz." not in built.ptx, "values must round as on the CPU"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
