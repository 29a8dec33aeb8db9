"""Pieces and weights that every kernel must get right. This imports only torch and the checker."""

from unittest import mock

import torch

from weighbridge.checker import formats
from weighbridge.checker.fingerprint import devices
from weighbridge.checker.fingerprint.finite import limit_of
from weighbridge.checker.fingerprint.tensors import Batch, Piece

FP8 = torch.float8_e4m3fn


def random(dtype, *shape, low=0, high=256):
    """Each byte is in [low, high)."""
    generator = torch.Generator().manual_seed(sum(shape))
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(low, high, size, dtype=torch.uint8, generator=generator).view(dtype)


def pieces(device):
    found = [
        Piece(random(torch.bfloat16, 3, 300).to(device), 2**33, 2**31 - 99),
        Piece(random(torch.float32, 1).to(device)[0]),
        Piece(random(torch.bfloat16, 37, 528).to(device), 7, 1000, 16),  # Several strips, runs and bands.
        Piece(random(torch.bfloat16, 37, 528).to(device).T, 7, 1000, 100),
        Piece(random(FP8, 2, 600, 16).to(device), band_rows=250, stacked=True),  # Narrow rows.
        Piece(random(torch.bfloat16, 640).to(device)[:, None], band_rows=80),  # A vector as a column.
        Piece(random(torch.float32, 4, 64).to(device)[:, 16:48], 2**19 - 4, 2**19 - 32),  # The last keys in the tables.
        Piece(random(torch.float32, 1, 8).to(device).expand(5, 8), 2**19 - 4),
    ]
    for dtype in (FP8, torch.bfloat16, torch.float32, torch.float64, torch.complex128):
        stack = random(dtype, 2, 7, 11).to(device)
        found += [Piece(stack, 5, 3, 4, stacked=True), Piece(stack[1].T, band_rows=8), Piece(stack[:, 1::2, ::3])]
    return found


def layers(rows, cols):
    """The tensors of a layer in each format, with any codes but NaNs. `rows` and `cols` are multiples of 8 and 128."""

    def fp8(*shape, dtype=FP8):
        codes = random(torch.uint8, *shape)
        return codes.masked_fill(~codes.view(dtype).float().isfinite(), 1).view(dtype)

    def floats(*shape, dtype=torch.float32):
        return random(dtype, *shape, low=40, high=70)

    def powers(*shape, dtype=torch.uint8):
        return random(dtype, *shape, low=110, high=130)

    def words(*shape):
        return random(torch.int32, *shape)

    blocks, groups, half = (-(-rows // 128), cols // 128), cols // 32, torch.float16
    pairs, int8 = random(torch.uint8, rows, cols // 2), random(torch.int8, rows, cols)
    order = {"g_idx": (torch.arange(cols) * 7 % groups).int()}
    grouped = {"scales": floats(groups, rows, dtype=half), "qzeros": words(groups, rows // 8)}
    nvfp4 = {"weight_packed": pairs, "weight_scale": floats(rows, cols // 16, dtype=FP8)}
    int4 = {"weight_packed": words(rows, cols // 8), "weight_scale": floats(rows, groups, dtype=torch.bfloat16)}
    others = (torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
    return {
        "block": {"weight": fp8(2, rows, cols), "weight_scale_inv": floats(2, *blocks)},
        "ragged": {"weight": fp8(rows, cols - 5), "weight_scale_inv": floats(*blocks, dtype=torch.float64)},
        "packed": {"weight": fp8(rows, cols), "weight_scale_inv": powers(-(-cols // 512), rows, dtype=torch.int32).T},
        "transposed": {"weight": fp8(rows, cols).T, "weight_scale": floats(1, rows)},
        **{str(dtype): {"weight": fp8(rows, cols, dtype=dtype), "weight_scale": floats(1)} for dtype in others},
        "int8": {"weight": int8, "weight_scale": floats(rows, 1, dtype=half)},
        "asymmetric": {"weight": int8, "weight_scale": floats(rows, 1), "weight_zero_point": int8[:, :1]},
        "mxfp8": {"weight": fp8(rows, cols), "weight_scale": powers(rows, groups)},
        "mxfp4": {"weight": pairs, "weight_scale": powers(rows, groups)},
        "nvfp4": nvfp4 | {"weight_scale_2": floats(1)},
        "compressed nvfp4": nvfp4 | {"weight_global_scale": floats(2)},
        "int4": int4,
        "asymmetric int4": int4 | {"weight_zero_point": words(rows // 8, groups)},
        "awq": {"qweight": words(cols, rows // 8)} | grouped,
        "gptq": {"qweight": words(cols // 8, rows)} | grouped,
        "act order": {"qweight": words(cols // 8, rows)} | grouped | order,
    }


def weights(device, rows=8, cols=128):
    found = {}
    for name, tensors in layers(rows, cols).items():
        held = {leaf: tensor.to(device) for leaf, tensor in tensors.items()}
        found[name] = formats.find(next(iter(held)), held, formats.Metadata((128, 128)))
    return found


def answers(device, **size):
    """All that one batch says of the pieces and the weights, whose bits it reads too, as a snapshot does."""
    batch, counts = Batch(), []
    for piece in pieces(device):
        limit = limit_of(piece.tensor.dtype)
        place = batch.add(piece, limit=limit)
        counts += [place + 1] if limit else []
    for weight in weights(device, **size).values():
        batch.add(Piece(weight.coded().codes.tensor, band_rows=5, stacked=True))
        counts.append(batch.add_values(weight.coded()))
    collected = batch.collect()
    for place in counts:  # Of a count, only whether it is zero means anything.
        collected[place][:, -1] = collected[place][:, -1] != 0
    return [sums.tolist() for sums in collected]


class DeviceBatch(Batch):
    """Takes CPU tensors down the path of an accelerator's."""

    def on_host(self, tensor):
        return False


def sums_by(kernel, pieces):
    with mock.patch.object(devices, "kernel_for", lambda device: kernel):
        batch = DeviceBatch()
        for piece in pieces:
            batch.add(piece)
        return batch.collect()
