import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")]


def run(tmp_path, *arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.triton_child", *arguments]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]


def test_interpreted_kernels_agree_with_the_reference_and_numba(tmp_path):
    run(tmp_path, "interpret", interpret=True)


@pytest.mark.parametrize("capability", ["90", "100"])
def test_kernels_compile_for_hopper_and_blackwell_with_no_spills(capability, tmp_path):
    run(tmp_path, "compile_for", capability, interpret=False)
