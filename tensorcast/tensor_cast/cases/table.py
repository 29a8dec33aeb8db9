"""Finds the table in a file: its separator and its header, below whatever stands above it."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from tensor_cast.text import decode

from .columns import COLUMNS, column_names
from .errors import CasesError

MAX_LINES_ABOVE_HEADER = 50
DELIMITERS = (",", ";", "\t", "|")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_INVISIBLE = dict.fromkeys(map(ord, "\0\ufeff\u200b\u200e\u200f"))


@dataclass(frozen=True)
class Header:
    """How to know a kind of table's header."""

    names: Callable[[list[str]], list[str]]  # from its titles
    known: Set[str]
    example: str


CASES = Header(column_names, COLUMNS.keys(), "model,device,engine,quant,tp,dp,ep,isl,osl,concurrency")


@dataclass(frozen=True)
class Table:
    names: list[str]
    delimiter: str
    lines: list[tuple[int, list[str]]]  # each line's number and cells, without the blank ones


def read_table(data: bytes, header: Header = CASES) -> Table:
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise CasesError("the file is a workbook or an archive; save the sheet as CSV")
    lines = io.StringIO(decode(data).translate(_INVISIBLE), newline=None).readlines()
    if not any(line.strip() for line in lines):
        raise CasesError("the file is empty")
    start, delimiter, names = _find_header(lines, header)
    twice = sorted({name for name in names if name in header.known and names.count(name) > 1})
    if twice:
        raise CasesError(f"line {start + 1}: more than one column gives {twice[0]!r}; keep one")
    return Table(names, delimiter, list(_records(lines, start + 1, delimiter)))


def is_comment(first_cell: str) -> bool:
    """Or a code fence. A spreadsheet's #N/A or #REF! is neither."""
    return first_cell.startswith(("#", "```")) and not re.fullmatch(r"#[A-Z/0]+[!?]?", first_cell)


def _cells(lines: list[str], start: int, delimiter: str) -> tuple[list[str], int]:
    """The cells of the record that begins on a line, and how many lines it takes."""
    if '"' not in lines[start]:  # a trace has many lines, and a reader for each would take most of its time
        return [cell.strip() for cell in lines[start].split(delimiter)], 1
    rest = (lines[index] for index in range(start, len(lines)))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [cell.strip() for cell in next(reader)], reader.line_num
    except csv.Error:
        pass
    # A quote that never closes must not swallow the rows below it.
    try:
        cells = next(csv.reader([lines[start]], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        cells = lines[start].split(delimiter)
    return [cell.strip() for cell in cells], 1


def _find_header(lines: list[str], header: Header) -> tuple[int, str, list[str]]:
    """The first of the top lines that names the most known columns."""
    best, found = 0, (0, ",", [""])
    for index, delimiter in itertools.product(range(min(len(lines), MAX_LINES_ABOVE_HEADER)), DELIMITERS):
        cells, length = _cells(lines, index, delimiter)
        names = header.names(cells)
        known = len(header.known & set(names))
        if known > best:
            best, found = known, (index + length - 1, delimiter, names)
    if not best:
        for number, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER], 1):
            if number > 1 and line.startswith("{") and not lines[0].lstrip().startswith(("{", "[")):
                raise CasesError(f"JSON begins on line {number}, and can have no text above it; remove that")
        raise CasesError(
            f"no header in the first {MAX_LINES_ABOVE_HEADER} lines; one line must name the columns, "
            f"such as {header.example}"
        )
    return found


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    while start < len(lines):
        cells, length = _cells(lines, start, delimiter)
        if any(cells):
            yield start + 1, cells
        start += length
