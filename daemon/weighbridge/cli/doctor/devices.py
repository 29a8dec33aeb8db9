"""Has the fingerprint kernel of each device give known answers, and measures its speed."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from weighbridge.agent.doctor import Check

if TYPE_CHECKING:
    import torch

ROW, COLUMN = 5, 77
KNOWN_ANSWERS = {
    "uint8": 8147323874635916000,
    "bfloat16": 1142704566604866973,
    "float32": 6832116189554320880,
    "int64": 7842152290411757642,
}
"""The fingerprints of `known_case`, as a shard whose corner is at ROW and COLUMN."""
MEASURED_BYTES = {"cpu": 256 << 20, "cuda": 4 << 30}
"""More than the caches hold. A GPU gives at most a quarter of its free memory, since an engine may be running."""


def known_case(dtype_name: str) -> "torch.Tensor":
    import torch

    dtype = getattr(torch, dtype_name)
    count = 37 * 1051 * dtype.itemsize
    return (torch.arange(count) ** 2 % 251).to(torch.uint8).view(dtype).view(37, 1051)


def checks() -> Iterator[Check]:
    try:
        import torch

        accelerator = torch.accelerator.current_accelerator(check_available=True)
        names = ["cpu", *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()) if accelerator)]
    except Exception as error:
        yield Check("devices", "problem", f"torch cannot list them: {error}", "Mend the install of torch.")
        return
    for name in names:
        yield from _check(name)


def _speed(device: "torch.device") -> str:
    import torch

    from weighbridge.checker.fingerprint.tensors import fingerprint

    size = MEASURED_BYTES.get(device.type, MEASURED_BYTES["cpu"])
    if device.type == "cuda":
        size = min(size, torch.cuda.mem_get_info(device)[0] // 4)
    words = torch.ones(max(size >> 14, 1), 1 << 11, dtype=torch.int64, device=device)

    def rate(read: Callable[[], object]) -> str:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            read()
            times.append(time.perf_counter() - start)
        return f"{words.nbytes / min(times) / 1e9:,.1f} GB/s"

    bf16, fp8 = (rate(partial(fingerprint, words.view(dtype))) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
    return f"reads bf16 at {bf16} and FP8 at {fp8}, where a bare read makes {rate(lambda: int(words.sum()))}"


def _check(name: str) -> Iterator[Check]:
    try:
        import torch

        from weighbridge.checker.fingerprint.tensors import fingerprint
        from weighbridge.checker.preparation import prepare

        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            prepare(torch.device(name))
            answers = {dtype: fingerprint(known_case(dtype).to(name), ROW, COLUMN) for dtype in KNOWN_ANSWERS}
            speed = _speed(torch.device(name)) if answers == KNOWN_ANSWERS else ""
    except Exception as error:
        mend = "Reinstall numba and NumPy." if name == "cpu" else "Free some of its memory, or mend its driver."
        yield Check(name, "problem", f"the fingerprint kernel cannot run: {type(error).__name__}: {error}", mend)
        return
    if wrong := [dtype for dtype in KNOWN_ANSWERS if answers[dtype] != KNOWN_ANSWERS[dtype]]:
        mend = "Trust no check there. " + ("Reinstall numba." if name == "cpu" else "Test the device and its driver.")
        yield Check(name, "problem", f"the fingerprint kernel gives wrong answers for {', '.join(wrong)}", mend)
        return
    yield Check(name, "ok", f"the fingerprint kernel gives the known answers, and {speed}")
    for text in {str(warning.message) for warning in raised if "fingerprint kernel" in str(warning.message)}:
        yield Check(name, "note", text, "For fast checks, install Triton and a C compiler.")
