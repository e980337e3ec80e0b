"""Counts what a compiled GPU program does, from its text. XLA's own analysis needs a real card.

Bytes moved are the inputs plus the outputs of every kernel. A slice reads only what it returns,
and an update in place writes only what changes. Of a conditional's branches, the cheapest counts:
the others are the rare steps that exchange weights or log.
"""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*|)$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply)=%?([\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_NO_KERNEL = {
    "parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all",
    "all-reduce-done", "async-done", "copy-done",
}  # fmt: skip


class Kernel(NamedTuple):
    """One GPU kernel of a compiled program."""

    name: str
    kind: str  # convolution, matmul, all-reduce or other.
    bytes_moved: int
    runs: int  # More than once in a loop.


class _Instruction(NamedTuple):
    """One line of a compiled program's text."""

    name: str
    arrays: list[int]  # The bytes of each array in its result.
    opcode: str
    operands: list[str]
    arguments: str
    attributes: str


_Computation = dict[str, _Instruction]  # In order, with the result last.


def kernels(text: str) -> list[Kernel]:
    """The kernels in a compiled program's text, in the order in which they are launched."""
    computations: dict[str, _Computation] = collections.defaultdict(dict)
    current = entry = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = header[2]
            entry = current if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, arguments, attributes = found.groups()
            operands = re.findall(r"%([\w.-]+)", arguments)
            computations[current][name] = _Instruction(
                name, _array_bytes(shape), opcode, operands, arguments, attributes
            )
    if not entry:
        raise ValueError("This is not the text of a compiled XLA program.")
    return list(_walk(computations, entry, runs=1))


def _walk(computations: dict[str, _Computation], name: str, runs: int) -> Iterator[Kernel]:
    computation = computations[name]
    for op in computation.values():
        if op.opcode in _NO_KERNEL:
            continue
        called = _CALLED.search(op.attributes)
        if called and op.opcode in ("while", "call", "async-start"):
            trips = _TRIPS.search(op.attributes)
            yield from _walk(computations, called[1], runs * (int(trips[1]) if trips else 1))
        elif op.opcode == "conditional":
            names = re.findall(r"%([\w.-]+)", op.attributes.partition(", metadata=")[0])
            branches = [list(_walk(computations, n, runs)) for n in names if n in computations]
            yield from min(branches, key=lambda branch: sum(k.bytes_moved for k in branch))
        elif called and op.opcode == "fusion":
            yield Kernel(op.name, _kind(op), _fusion_bytes(computations[called[1]]), runs)
        else:
            # The last result of a library call is its workspace.
            written = (
                sum(op.arrays[:-1] if op.opcode == "custom-call" else op.arrays) or op.arrays[0]
            )
            read = sum(sum(computation[operand].arrays) for operand in op.operands)
            yield Kernel(op.name, _kind(op), written + (written if _slices(op) else read), runs)


def _fusion_bytes(fusion: _Computation) -> int:
    users = collections.defaultdict(list)
    for op in fusion.values():
        for operand in set(op.operands):
            users[operand].append(op)

    def read(op: _Instruction) -> int:
        parts = 0
        for user in users[op.name]:
            if user.opcode == "bitcast":
                parts += read(user)
            elif _slices(user):
                parts += sum(user.arrays)
            elif not (user.opcode == "dynamic-update-slice" and user.operands[0] == op.name):
                return sum(op.arrays)
        return min(parts, sum(op.arrays)) if users[op.name] else sum(op.arrays)

    result = next(reversed(fusion.values()))
    if result.opcode == "dynamic-update-slice":
        result = fusion[result.operands[1]]
    return sum(result.arrays) + sum(read(op) for op in fusion.values() if op.opcode == "parameter")


def _slices(op: _Instruction) -> bool:
    return op.opcode in ("slice", "dynamic-slice")


def _kind(op: _Instruction) -> str:
    if op.opcode.startswith("all-reduce"):
        return "all-reduce"
    if "__cudnn$conv" in op.attributes:
        return "convolution"
    return "matmul" if re.search(r"__cublas|_gemm", op.attributes) else "other"


def _array_bytes(shape: str) -> list[int]:
    return [
        math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
        for _, bits, sizes in _ARRAY.findall(shape)
    ]
