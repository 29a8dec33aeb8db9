import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import weighbridge.checker
from tests.kernels.kernel_cases import sums_by
from weighbridge.checker import BadInput
from weighbridge.checker.fingerprint import MASK, devices, keys, tensors
from weighbridge.checker.fingerprint.arrays import array_band_sums, fingerprint_array
from weighbridge.checker.fingerprint.devices import reference
from weighbridge.checker.fingerprint.tensors import Piece, band_sums, fingerprint, fingerprint_shard

TASK_BYTES = "weighbridge.checker.fingerprint.cpu.sums.TASK_BYTES"
law = settings(max_examples=40, derandomize=True, deadline=None, database=None)

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
DTYPES = [dtype for dtype in DTYPES if "qint" not in str(dtype) and "quint" not in str(dtype)]
ONE_OF_EACH_WIDTH = (torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64, torch.complex128)


def random_tensor(shape, dtype, seed=0):
    count = int(np.prod(shape))
    raw = torch.from_numpy(np.random.default_rng(seed).integers(0, 256, max(count, 1) * dtype.itemsize, np.uint8))
    return (raw & 1 if dtype is torch.bool else raw).view(dtype)[:count].view(shape)


@st.composite
def some_tensor(draw, min_dims=0):
    shape = draw(st.lists(st.integers(1, 9), min_size=min_dims, max_size=4))
    return random_tensor(shape, draw(st.sampled_from(ONE_OF_EACH_WIDTH)), draw(st.integers(0, 99)))


def by_definition(tensor, row=0, col=0):
    """The formula, in Python's integers."""

    def mix(word):
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
        word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
        return word ^ word >> 31

    def column_key(j):
        key = (j + 0x2545F491) % 2**31
        key = (key ^ key >> 16) * 0x7FEB352D % 2**31
        key = (key ^ key >> 15) * 0x046CA68B % 2**31
        return (key ^ key >> 16) * 2 + 1

    width, halves = min(tensor.element_size(), 8), 1 + (tensor.element_size() == 16)
    cols = (tensor.shape[-1] if tensor.dim() else 1) * halves
    total = 0
    for index, word in enumerate(tensor.reshape(-1).view(torch.uint8).numpy().view(f"u{width}").tolist()):
        i, j = divmod(index, cols)
        row_key = mix((row + i + 1) * 0x9E3779B97F4A7C15 & MASK) | 1
        total += row_key * column_key(col * halves + j) * (mix(word) if width == 8 else word)
    return total & MASK


def test_fingerprints_of_version_1_never_change():
    assert fingerprint(torch.ones(3, 3)) == 11014366692368187392


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_follows_the_definition(dtype):
    tensor = random_tensor((5, 7), dtype)
    assert fingerprint(tensor, 3, 11) == by_definition(tensor, 3, 11)


@law
@given(some_tensor(), st.integers(0, 2**40), st.integers(0, 2**33))
def test_any_shape_and_offset_follows_the_definition(tensor, row, col):
    assert fingerprint(tensor, row, col) == by_definition(tensor, row, col)


@law
@given(some_tensor(min_dims=1), st.data())
def test_any_split_adds_up(tensor, data):
    cuts = [sorted({0, length, *data.draw(st.sets(st.integers(0, length), max_size=2))}) for length in tensor.shape]
    total = 0
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        shard = tensor[tuple(slice(*span) for span in box)]
        total += fingerprint_shard(shard, [start for start, _ in box], tensor.shape)
    assert total & MASK == fingerprint(tensor)


@law
@given(some_tensor(min_dims=2), st.integers(1, 12), st.integers(0, 30))
def test_each_band_is_the_fingerprint_of_its_rows(tensor, band_rows, row):
    matrix = tensor.flatten(0, -2)
    edges = sorted({0, len(matrix), *(edge for edge in range(len(matrix)) if (row + edge) % band_rows == 0)})
    expected = [by_definition(matrix[start:stop], row + start) for start, stop in itertools.pairwise(edges)]
    assert band_sums([Piece(tensor, row, 0, band_rows)])[0].tolist() == [expected]


@law
@given(some_tensor(min_dims=1))
def test_each_matrix_of_a_stack_is_keyed_on_its_own(tensor):
    assert band_sums([Piece(tensor, 2, 5, stacked=True)])[0].tolist() == [[by_definition(one, 2, 5)] for one in tensor]


@law
@given(some_tensor(), st.data())
def test_any_single_change_shows(tensor, data):
    before, width = fingerprint(tensor), tensor.element_size()
    element = tensor.view(-1).view(torch.uint8).view(-1, width)[data.draw(st.integers(0, tensor.numel() - 1))]
    element ^= torch.tensor(list(data.draw(st.integers(1, 256**width - 1)).to_bytes(width)), dtype=torch.uint8)
    assert fingerprint(tensor) != before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str)
def test_no_two_sign_flips_or_swaps_cancel(dtype):
    tensor = torch.arange(1, 17).view(4, 4).to(dtype)
    variants = [tensor, -tensor]
    for pair in map(list, itertools.combinations(range(16), 2)):
        flipped, swapped = tensor.clone(), tensor.clone()
        flipped.view(-1)[pair] = -tensor.view(-1)[pair]
        swapped.view(-1)[pair] = tensor.view(-1)[pair[::-1]]
        variants += [flipped, swapped]
    assert len(set(tensors.fingerprints(map(Piece, variants)))) == len(variants)


def test_no_two_columns_share_a_key():
    column_keys = np.sort(keys.column_keys(0, 1 << 20))
    assert np.diff(column_keys).all() and (column_keys & 1).all()


@law
@given(some_tensor(min_dims=1), st.data(), st.booleans(), st.sampled_from([16, 200, 1 << 20]))
def test_layout_makes_no_difference(tensor, data, stacked, copy_bytes):
    order = data.draw(st.permutations(range(tensor.dim())))
    steps = [data.draw(st.integers(1, 2)) for _ in order]
    memory = random_tensor([tensor.shape[dim] * steps[dim] for dim in order], tensor.dtype)
    view = memory.permute(np.argsort(order).tolist())[tuple(slice(None, None, step) for step in steps)]
    tensors.as_bits(view).copy_(tensors.as_bits(tensor))
    with mock.patch.object(tensors, "COPY_BYTES", copy_bytes):
        strided, plain = band_sums(Piece(one, 3, 1, 4, stacked) for one in (view, tensor))
    assert strided.tolist() == plain.tolist()


def test_expanded_and_conjugate_views_count_by_what_they_show():
    row, numbers = torch.arange(5.0), torch.randn(3, 4, dtype=torch.complex64)
    assert fingerprint(row.expand(3, 5)) == fingerprint(row.repeat(3, 1))
    assert fingerprint(numbers.conj()) == fingerprint(numbers.conj().resolve_conj()) != fingerprint(numbers)


@law
@given(st.lists(some_tensor(), min_size=1, max_size=4), st.integers(2, 5), st.integers(7, 900))
def test_thread_count_makes_no_difference(some, thread_count, task_bytes):
    pieces = [Piece(tensor, band_rows=3) for tensor in some]
    alone = band_sums(pieces)
    with mock.patch(TASK_BYTES, task_bytes), mock.patch("torch.get_num_threads", lambda: thread_count):
        assert [sums.tolist() for sums in band_sums(pieces)] == [sums.tolist() for sums in alone]


@law
@given(some_tensor(min_dims=1), st.integers(0, 9), st.integers(0, 5), st.booleans(), st.sampled_from([20, 1 << 20]))
def test_kernel_makes_no_difference(tensor, row, band_rows, stacked, chunk):
    pieces = [Piece(tensor, row, 7, band_rows, stacked), Piece(tensor.transpose(0, -1))]
    with mock.patch.object(reference, "CHUNK_ELEMENTS", chunk * 8):
        for kernel in (reference.run, devices.through_host):
            assert [sums.tolist() for sums in sums_by(kernel, pieces)] == [sums.tolist() for sums in band_sums(pieces)]


def test_rows_longer_than_the_table_of_keys_agree_with_the_reference(threads):
    threads(2)
    pieces = [Piece(random_tensor((3, 150_001), torch.bfloat16), 1, 9, 2), Piece(random_tensor((700, 9), torch.int8).T)]
    with mock.patch(TASK_BYTES, 100_000):
        assert [sums.tolist() for sums in band_sums(pieces)] == [
            sums.tolist() for sums in sums_by(reference.run, pieces)
        ]


def test_arrays_and_tensors_agree_even_unaligned_and_read_only():
    tensor = random_tensor((6, 10), torch.float32)
    array = np.frombuffer(b"x" + tensor.numpy().tobytes(), np.uint32, offset=1).reshape(6, 10)
    assert fingerprint_array(array, 4, 2) == fingerprint(tensor, 4, 2) == fingerprint_array(array.astype(">u4"), 4, 2)
    assert fingerprint_array(array[::-1].T) == fingerprint(tensor.flip(0).T)
    assert array_band_sums(array, 4, row=3).tolist() == band_sums([Piece(tensor, 3, 0, 4)])[0][0].tolist()


def test_empty_tensors_have_the_fingerprint_zero():
    assert [fingerprint(torch.empty(shape)) for shape in ((0,), (0, 3), (3, 0))] == [0, 0, 0]


def test_memory_that_is_not_there_is_refused_and_never_read():
    freed, shrunk = torch.ones(1000), torch.ones(1000)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(40)
    for tensor in (freed, shrunk, torch.empty(3, device="meta"), torch.eye(3).to_sparse()):
        with pytest.raises(BadInput, match="cannot be fingerprinted"):
            fingerprint(tensor)


def test_a_shard_outside_its_tensor_is_refused():
    with pytest.raises(BadInput, match="does not lie within"):
        fingerprint_shard(torch.ones(2, 2), (1, 0), (2, 2))
    with pytest.raises(BadInput, match="negative"):
        fingerprint(torch.ones(2), row=-1)


@pytest.mark.parametrize(
    ("load", "complaint"),
    [(lambda: lambda reads, out, base: None, "wrong answer"), (lambda: __import__("no_such_triton"), "ModuleNotFound")],
)
def test_a_kernel_that_fails_its_known_answers_is_replaced(load, complaint):
    with pytest.warns(RuntimeWarning, match=complaint):
        assert devices.choose(torch.device("cpu"), load) is reference.run


WITHOUT_TORCH = """
import os, sys
import numpy as np
import weighbridge.checker.report.grouping, weighbridge.checker.merge
from weighbridge.checker.fingerprint import arrays
assert arrays.__file__.startswith(os.getcwd()) and "torch" not in sys.modules
data = np.arange(1 << 23, dtype=np.uint32).reshape(-1, 1024)
before = arrays.fingerprint_array(data, threads=3)
if (child := os.fork()) == 0:
    os._exit(arrays.fingerprint_array(data, threads=3) != before)
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.slow
def test_arrays_need_no_torch_nor_a_writable_folder_and_survive_a_fork(tmp_path):
    copy = tmp_path / "weighbridge" / "checker"
    shutil.copytree(Path(weighbridge.checker.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    # A file where a folder is wanted stops even root from writing.
    for blocked in (copy / "fingerprint" / "cpu" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, env=environment, check=True, timeout=600)
