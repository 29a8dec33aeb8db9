"""Compiles the Triton kernels for a GPU that need not be there, and reads the machine code."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from weighbridge.checker.fingerprint.devices.cuda import launch

POINTERS = {"table": "*i64", "out": "*i64", "row_keys": "*i64", "col_keys": "*i32", "tables": "*fp32"}


class Loop(NamedTuple):
    """An innermost loop that loads vectors of weights."""

    instructions: list[str]
    vectors: int

    @property
    def each(self):
        """Instructions for 16 bytes."""
        return len(self.instructions) / self.vectors


class Compiled(NamedTuple):
    ptx: str
    registers: int
    spilled_bytes: int
    loops: list[Loop]


def compiled(variant, capability):
    """As a launch specialises it: torch's allocations are aligned, and the two numbers are left alone."""
    kernel = launch.KERNELS[variant]
    signature = {name: POINTERS.get(name, "i32") for name in kernel.arg_names}
    aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in POINTERS}
    source = triton.compiler.ASTSource(kernel, signature, {}, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32), launch.options(variant))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name)
        code = _output(triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name)
    registers, stack, local = (int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    return Compiled(built.asm["ptx"], registers, stack + local, _loops(code))


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _loops(code):
    instructions, labels, spans = [], {}, []
    for line in code.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            instructions.append(found[1])
            if (target := re.search(r"BRA\b.*\((\.L_\w+)\)", found[1])) and target[1] in labels:
                spans.append((labels[target[1]], len(instructions)))
    loops = {(a, b): sum(bool(re.search(r"LDG\.E\S*\.128", one)) for one in instructions[a:b]) for a, b in spans}
    loops = {span: vectors for span, vectors in loops.items() if vectors}
    return [
        Loop(instructions[a:b], vectors)
        for (a, b), vectors in loops.items()
        if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in loops)
    ]
