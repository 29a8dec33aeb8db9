"""The samples by which a seal compares values. test_oracles.py holds `values` against other programs."""

import math

import numpy as np
import pytest
import torch

from tests.checker.quantisers import normal
from tests.kernels import kernel_cases
from weighbridge.checker import formats
from weighbridge.checker.fingerprint.coded import Coded
from weighbridge.checker.fingerprint.cpu import samples
from weighbridge.checker.fingerprint.probes import probe
from weighbridge.checker.formats.rounding import Allowance

ROWS = np.array([1, 130, 135])
WEIGHTS = {name: one for name, one in kernel_cases.weights("cpu", 136, 4224).items() if one.is_rounded_into}
EXACT = Allowance().rule()


@pytest.mark.parametrize("step", [1, 15])
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_kernel_and_a_devices_gather_take_the_values_where_rows_and_columns_cross(name, step):
    weight = WEIGHTS[name]
    expected = torch.cat([weight.values(at, 0, weight.rows)[ROWS, ::step] for at in range(weight.matrices)]).numpy()
    lattice = samples.Lattice(weight.coded(), ROWS, step)
    for way in (lattice.points(), lattice.gathered().points()):
        values, largest = samples.take(way, math.inf)
        np.testing.assert_array_equal(values, expected)
        assert largest == np.abs(expected).max()
        assert samples.departures(values, way, math.inf, EXACT).beyond == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("turned", [False, True])
def test_departures_are_counted_by_kind_and_row(dtype, turned):
    values = (normal(2, 136, 4100).abs() + 1).to(dtype)
    values = values.mT.contiguous().mT if turned else values
    values[0, 1, 30] = -3e38
    lattice = samples.Lattice(Coded.plain(values), ROWS, 15)
    before, largest = samples.take(lattice.points(), 1e30)
    assert largest < 10

    values[0, 1, 30] = 1  # A placeholder, which may become anything.
    values[0, 1, 31] = values[0, 2, 30] = 99  # Neither is sampled.
    values[0, 130, 2040] *= 2
    values[1, 1, 0], values[1, 1, 4095] = 0, math.nan
    values[1, 135, 4080:] *= -1  # The last run, which has two values.
    *counts, rows = samples.departures(before, lattice.points(), 1e30, EXACT)
    assert (counts, rows.tolist()) == ([5, 1, 1, 1], [False, True, False, True, False, True])


def test_rows_that_the_weight_lacks_are_refused():
    with pytest.raises(ValueError, match="too small"):
        samples.Lattice(Coded.plain(normal(1, 135, 8)), ROWS, 1).points()


def test_a_stencil_takes_the_same_points_from_other_memory():
    def lattice(codes, scales):
        weight = formats.find("weight", {"weight": codes, "weight_scale_inv": scales}, formats.Metadata((128, 128)))
        return samples.Lattice(weight.coded(), ROWS, 15)

    first, second = ([(normal(136, 256) * k).to(torch.float8_e4m3fn), torch.rand(2, 2) + k] for k in (100, 3000))
    stencil = lattice(*first).points().stencil(first)
    expected = second[0].float() * second[1].repeat_interleave(128, 0)[:136].repeat_interleave(128, 1)
    np.testing.assert_array_equal(samples.take(stencil.over(second, ROWS - 1), math.inf)[0], expected[ROWS - 1, ::15])
    assert lattice(*first).gathered().points().stencil(first) is None
    assert lattice(*first).points().stencil([*first, first[1].view(-1)]) is None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t[1].T, lambda t: t[:, 1:, ::2], lambda t: t.permute(2, 0, 1), lambda t: t[0, 0, 5]],
)
def test_a_probe_is_evenly_spaced_elements_in_the_order_of_their_indices(view, dtype):
    tensor = view((torch.rand(3, 50, 40) * 200).to(dtype))
    found, flat = probe(tensor), tensor.flatten()
    assert len(found) >= min(len(flat), 256)
    taken = torch.from_numpy(found).view(dtype).flatten()
    assert any(taken.equal(flat[::step]) for step in range(1, 30, 2))
