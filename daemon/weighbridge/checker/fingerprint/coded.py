"""Says where a weight's codes and scales lie, so that torch and the kernels can all decode it.

    value = (code - zero) * (scale * outer)

Each of those is a `Field`. The kernels read a `Coded` as one row of integers, whose layout is at the end of this file.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, Self

import torch


class Number(IntEnum):
    """What a field's bits stand for. Those before FLOAT32 have at most 8 bits, and a row in `TABLES`."""

    E4M3 = 0
    E4M3_UZ = 1
    E5M2 = 2
    E5M2_UZ = 3
    E2M1 = 4
    INT8 = 5
    UNSIGNED = 6
    PLUS_1 = 7
    LESS_8 = 8
    LESS_128 = 9
    UE8M0 = 10
    FLOAT32 = 11
    BFLOAT16 = 12
    FLOAT16 = 13
    INT32 = 14


NUMBER_OF = {
    torch.float8_e4m3fn: Number.E4M3,
    torch.float8_e4m3fnuz: Number.E4M3_UZ,
    torch.float8_e5m2: Number.E5M2,
    torch.float8_e5m2fnuz: Number.E5M2_UZ,
    torch.int8: Number.INT8,
    torch.uint8: Number.UNSIGNED,
    torch.float8_e8m0fnu: Number.UE8M0,
    torch.float32: Number.FLOAT32,
    torch.bfloat16: Number.BFLOAT16,
    torch.float16: Number.FLOAT16,
    torch.int32: Number.INT32,
}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_OFFSETS = {Number.PLUS_1: 1, Number.LESS_8: -8, Number.LESS_128: -128}
_INTERLEAVED = (0, 4, 1, 5, 2, 6, 3, 7)


def _tables() -> torch.Tensor:
    every = torch.arange(256, dtype=torch.uint8, device="cpu")
    rows = {number: every.view(dtype).float() for dtype, number in NUMBER_OF.items() if dtype.itemsize == 1}
    rows |= {number: every.float() + offset for number, offset in _OFFSETS.items()}
    rows[Number.E2M1] = torch.tensor([*_E2M1, *(-one for one in _E2M1)] * 16, dtype=torch.float32, device="cpu")
    return torch.stack([rows[number] for number in sorted(rows)])


TABLES = _tables()
"""The float32 value of each byte, for each small Number. A table works where a device cannot convert a dtype.

No device keeps a copy. One made while the engine loads would lie among its weights, and be discarded when it sleeps.
"""


def look_up(codes: torch.Tensor, number: Number) -> torch.Tensor:
    places = (codes.view(torch.uint8) if codes.element_size() == 1 else codes).int()
    return TABLES[number].to(codes.device, non_blocking=True).index_select(0, places.flatten()).view(places.shape)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields of each byte or int32 along the last dimension, the lowest bits first."""
    words = words.view(torch.uint8) if words.element_size() == 1 else words
    shifts = torch.arange(0, 8 * words.element_size(), bits, dtype=words.dtype, device=words.device)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


class Field(NamedTuple):
    """A stack of grids, with one number for each block of the weight."""

    tensor: torch.Tensor
    """(matrices, rows, columns)."""
    block: tuple[int, int] = (1, 1)
    number: Number | None = None
    """By default, what the dtype says."""
    bits: int = 0
    """If an element packs several numbers, the bits of each, the lowest first."""
    packs_rows: bool = False
    """The numbers in one element are of successive rows, and not columns."""
    interleaved: bool = False
    """An element holds its eight numbers in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    top: int = 0
    """The tensor holds the grid's rows only from this one on."""

    @property
    def per_element(self) -> tuple[int, int]:
        """The rows and the columns of the grid in one element."""
        count = 8 * self.tensor.element_size() // self.bits if self.bits else 1
        return (count, 1) if self.packs_rows else (1, count)

    def grid(self, matrix: int, start: int, stop: int) -> torch.Tensor:
        """As float32: the grid's row for each of the weight's rows [start, stop)."""
        (height, _), per_row = self.block, self.per_element[0]
        first, last = start // height - self.top, -(-stop // height) - self.top
        held = self.tensor[matrix, first // per_row : -(-last // per_row)]
        if self.bits:
            held = unpack(held.T if self.packs_rows else held, self.bits)
            if self.interleaved:
                held = torch.stack([held[:, at::8] for at in _INTERLEAVED], dim=-1).flatten(1)
            held = held.T[first % per_row :][: last - first] if self.packs_rows else held
        grid = self._decoded(held)
        if height == 1:
            return grid
        return grid[torch.arange(start, stop, device=grid.device) // height - start // height]

    def at(self, rows: torch.Tensor, cols: torch.Tensor) -> torch.Tensor:
        """As float32: the numbers where these rows and columns of the weight cross, in each matrix."""
        assert not (self.packs_rows and self.bits) and not self.interleaved, "no such format is sampled"
        tensor = self.tensor.view(torch.uint8) if self.tensor.element_size() == 1 else self.tensor
        rows, cols, count = rows // self.block[0] - self.top, cols // self.block[1], self.per_element[1]
        held = tensor[:, rows[:, None], cols // count].flatten(0, 1)
        if self.bits:
            return self._decoded((held >> cols % count * self.bits) & ((1 << self.bits) - 1))
        return self._decoded(held.view(self.tensor.dtype))

    def _decoded(self, held: torch.Tensor) -> torch.Tensor:
        number = NUMBER_OF.get(held.dtype) if self.number is None else self.number
        return look_up(held, number) if number is not None and number < Number.FLOAT32 else held.float()

    def turned(self) -> Self:
        return self._replace(tensor=self.tensor.mT, block=self.block[::-1], packs_rows=not self.packs_rows)

    @property
    def is_known(self) -> bool:
        return self.number is not None or self.tensor.dtype in NUMBER_OF

    def for_kernels(self) -> Self:
        """The same, or a float32 copy if the kernels do not know its dtype."""
        return self if self.is_known else self._replace(tensor=self.tensor.float())

    def integers(self) -> tuple[int, ...]:
        tensor, (per_row, per_col) = self.tensor, self.per_element
        width, number = tensor.element_size(), NUMBER_OF[tensor.dtype] if self.number is None else self.number
        matrix_step, row_step, col_step = (step * width for step in tensor.stride())
        return (
            *(tensor.data_ptr() - self.top * row_step, number, self.bits or 8 * width, matrix_step, row_step, col_step),
            *(*self.block, per_row.bit_length() - 1, per_col.bit_length() - 1, self.interleaved),
        )


class Coded(NamedTuple):
    """A stack of matrices of values."""

    shape: tuple[int, int, int]
    codes: Field
    scales: Field | None = None
    zeros: Field | None = None
    """In the same blocks as the scales."""
    outer: Field | None = None
    """A second scale, one for each row. The first then has blocks of one row."""
    groups: Field | None = None
    """For each column, its column in `scales` and `zeros`. One that does not exist decodes as NaN."""
    divides: bool = False
    """The scales are divided by `outer`."""
    agreeing_rows: int = 0
    """Each run of this many rows repeats its scales, which have blocks of one row. A row that does not is a flaw."""

    @classmethod
    def plain(cls, values: torch.Tensor) -> Self:
        """Of a stack in which each element is a value."""
        return cls((values.shape[0], values.shape[1], values.shape[2]), Field(values))

    @property
    def device(self) -> torch.device:
        return self.codes.tensor.device

    @property
    def fields(self) -> tuple[Field | None, ...]:
        return self[1:6]

    def turned(self) -> Self:
        """The transposed matrices, of a weight with no more than codes, scales and zeros."""
        return self._with_each(Field.turned)._replace(shape=(self.shape[0], self.shape[2], self.shape[1]))

    def codes_of(self, matrix: int, start: int, stop: int) -> torch.Tensor:
        """The numbers that rows [start, stop) encode, less any zero point: float32, (stop - start, cols)."""
        codes = self.codes.grid(matrix, start, stop)[:, : self.shape[2]]
        if self.zeros is None:
            return codes
        return codes - self._spread(self.zeros.grid(matrix, start, stop), self.zeros, matrix)

    def scale_grid(self, matrix: int, start: int, stop: int) -> torch.Tensor:
        """For each of those rows, the scale of each block along it."""
        assert self.scales is not None
        grid = self.scales.grid(matrix, start, stop)
        if self.groups is None:
            grid = grid[:, : -(-self.shape[2] // self.scales.block[1])]
        if self.outer is None:
            return grid
        outer = self.outer.grid(matrix, start, stop)
        return grid / outer if self.divides else grid * outer

    def scales_of(self, matrix: int, start: int, stop: int) -> torch.Tensor:
        """Float32, and broadcastable to the shape of the codes."""
        if self.scales is None:
            return torch.ones(stop - start, 1, dtype=torch.float32, device=self.device)
        return self._spread(self.scale_grid(matrix, start, stop), self.scales, matrix)

    def at(self, rows: torch.Tensor, cols: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes, less any zero point, and scales where these rows and columns cross: (matrices * rows, cols)."""
        assert self.groups is None, "no such format is sampled"
        codes = self.codes.at(rows, cols)
        scales = self.scales.at(rows, cols) if self.scales else torch.ones_like(codes)
        if self.outer:
            outer = self.outer.at(rows, cols)
            scales = scales / outer if self.divides else scales * outer
        return codes - self.zeros.at(rows, cols) if self.zeros else codes, scales

    def _spread(self, grid: torch.Tensor, field: Field, matrix: int) -> torch.Tensor:
        if self.groups is not None:
            order = self.groups.tensor[matrix, 0]
            valid = order.long().clamp(0, grid.shape[1] - 1)
            return torch.where(valid == order, grid[:, valid], torch.nan)
        if grid.shape[1] == 1:
            return grid
        return grid[:, :, None].expand(-1, -1, field.block[1]).reshape(len(grid), -1)[:, : self.shape[2]]

    def check(self, matrix: int, rows: range, cols: range) -> None:
        """The kernels check no index, so every field must hold its numbers for these rows and columns."""
        for field in filter(None, self.fields):
            (matrices, height, width), (per_row, per_col) = field.tensor.shape, field.per_element
            down = (0, 0) if field is self.groups else (rows[0] // field.block[0], rows[-1] // field.block[0])
            across = cols[-1] // field.block[1]
            if self.groups and self.scales and (field is self.scales or field is self.zeros):
                across = self.scales.tensor.shape[2] - 1
            inside = field.top <= down[0] <= down[1] < field.top + height * per_row and across < width * per_col
            if not (inside and 0 <= matrix < matrices and cols[0] >= 0):
                raise ValueError(f"a tensor of shape {list(field.tensor.shape)} is too small for {list(self.shape)}")

    def for_kernels(self) -> Self:
        return self if all(field.is_known for field in self.fields if field) else self._with_each(Field.for_kernels)

    def _with_each(self, change: Callable[[Field], Field]) -> Self:
        changed: dict[str, Any] = {
            name: change(field) for name, field in zip(self._fields[1:], self.fields, strict=False) if field
        }
        return self._replace(**changed)

    def integers(self) -> list[int]:
        """Call it on the result of `for_kernels`, and keep that for as long as a kernel may read."""
        row = [one for field in self.fields for one in (field.integers() if field else _ABSENT)]
        return [*row, self.scales.tensor.shape[2] if self.scales else 0, self.divides, self.agreeing_rows]


# A field's integers. Steps count bytes, and an element holds 2**shift rows or columns. An absent field has no address.
ADDRESS, NUMBER, BITS, MATRIX_STEP, ROW_STEP, COL_STEP, BLOCK_ROWS, BLOCK_COLS, ROW_SHIFT, COL_SHIFT, INTERLEAVED = (
    range(11)
)
_ABSENT = (0, 0, 8, 0, 0, 0, 1, 1, 0, 0, 0)
# Where each field's integers begin, and then the rest.
FIELD_STARTS = range(0, 5 * len(_ABSENT), len(_ABSENT))
(CODES, SCALES, ZEROS, OUTER, GROUPS), GROUP_COUNT = FIELD_STARTS, FIELD_STARTS.stop
DIVIDES, AGREEING_ROWS = GROUP_COUNT + 1, GROUP_COUNT + 2
