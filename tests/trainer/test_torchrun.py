"""One checkpoint, read by several ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from tests.support.own_network import in_own_network
from tests.support.trainer_process import call_with_trainers, on_ranks
from tests.verify.engine import saved, weights
from weighbridge.checker.errors import BadInput
from weighbridge.checker.verify import manifest_of_checkpoint
from weighbridge.checker.verify.reference import from_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture
def checkpoint(tmp_path):
    """Three files. The first holds one tensor that is larger than a rank's share, and has a NaN near its end."""
    (folder := tmp_path / "checkpoint").mkdir()
    large = torch.rand(1, 4096).expand(4608, -1).contiguous()
    large[-2, 5] = torch.nan
    for number, tensors in enumerate([{"large": large}, weights(moe=True), {"last": torch.arange(7)}], 1):
        save_file(tensors, folder / f"model-{number}-of-3.safetensors")
    return folder


def test_under_torchrun_the_command_writes_the_same_bytes_as_one_process(checkpoint, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "weighbridge.cli", "manifest", checkpoint, "-o", tmp_path / "shared"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        in_own_network([*launch, *command]), env=environment, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode, done.stdout.count("Wrote")) == (0, 1), done.stderr
    assert (tmp_path / "shared").read_bytes() == manifest_of_checkpoint(checkpoint).to_document()


def test_a_process_that_only_inherited_a_ranks_variables_reads_alone():
    variables = {"TORCHELASTIC_RUN_ID": "7", "TORCHELASTIC_RESTART_COUNT": "0", "WORLD_SIZE": "2", "RANK": "0"}
    ask = "from weighbridge.checker.verify.reference.torchrun import launched_by_torchrun as l; print(l())"
    rank = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ask!r}])"
    assert subprocess.check_output([sys.executable, "-c", rank], env=os.environ | variables, text=True) == "False\n"


def read_together(checkpoint, copies):
    from_checkpoint.TASK_BYTES = 1 << 20
    totals, seen = [], {}
    made = manifest_of_checkpoint(checkpoint, group=dist.group.WORLD, progress=lambda done, _: totals.append(done))
    for case, odd in {"another step": copies[1], "absent": Path(copies[1]) / "absent"}.items():
        with pytest.raises(BadInput) as refusal:
            manifest_of_checkpoint(odd if dist.get_rank() == 2 else copies[0], group=dist.group.WORLD)
        seen[case] = str(refusal.value)
    return made.to_document(), totals[-1], seen


def on_three_ranks(*arguments):
    return on_ranks(3, read_together, *arguments)


def test_ranks_read_equal_shares_and_refuse_hosts_whose_files_differ(checkpoint, tmp_path):
    copies = [saved(weights(seed=seed), tmp_path / str(seed)) for seed in range(2)]
    alone, ranks = manifest_of_checkpoint(checkpoint), call_with_trainers(on_three_ranks, checkpoint, copies)
    assert alone.flaws == {"large": "nan"}
    assert sum(size for _, size, _ in ranks) == alone.total_bytes
    for document, size, refusals in ranks:
        assert document == alone.to_document()
        assert size == pytest.approx(alone.total_bytes / 3, rel=0.05)
        assert "ranks 0 and 2 see different checkpoints" in refusals["another step"]
        assert "rank 2: there is no file or folder" in refusals["absent"]
