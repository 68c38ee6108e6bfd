"""Reads XLA's optimised program: its launches, and the bytes that each reads and writes."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)$", re.M)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)

# These only name memory that is there already.
_BOOKKEEPING = r"parameter|constant|(get-)?tuple(-element)?|bitcast|opt-barrier|.*-done"


class Instruction(NamedTuple):
    shape: str
    operation: str
    operands: list
    attributes: str

    @property
    def bytes(self):
        arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", self.shape)
        sizes = (math.prod(map(int, re.findall(r"\d+", axes))) for _, axes in arrays)
        return sum(int(bits or 8) // 8 * n for (bits, _), n in zip(arrays, sizes, strict=True))

    @property
    def callees(self):
        return re.findall(r"%([\w.-]+)", self.attributes.split("metadata=")[0])


class Launch(NamedTuple):
    times: int
    bytes: int
    text: str


def launches(text):
    program, entry = {}, None
    for is_entry, name, body in _COMPUTATION.findall(text):
        program[name] = {
            own: Instruction(shape, operation, re.findall(r"%([\w.-]+)", operands), rest)
            for own, shape, operation, operands, rest in _INSTRUCTION.findall(body)
        }
        entry = name if is_entry else entry
    return _walk(program, entry)


def _walk(program, name):
    found = []
    for own, i in program[name].items():
        if i.operation == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)', i.attributes)
            body = _walk(program, re.search(r"body=%([\w.-]+)", i.attributes)[1])
            found += [a._replace(times=a.times * int(known[1] if known else 1)) for a in body]
        elif i.operation in ("conditional", "call"):
            arms = [_walk(program, callee) for callee in i.callees if callee in program]
            found += max(arms, key=lambda arm: sum(a.times * (a.bytes + 1e6) for a in arm))
        elif not re.fullmatch(_BOOKKEEPING, i.operation):
            if i.operation == "fusion":
                moved = _fused_bytes(program[i.callees[0]])
            else:
                moved = i.bytes + sum(program[name][operand].bytes for operand in i.operands)
            found.append(Launch(_calls(i), moved, f"{own} = {i.shape[:100]}"))
    return found


def _calls(i):
    """jaxlib loops over a batch of LU factorisations unless the matrices are square."""
    if "cusolver_getrf" not in i.attributes:
        return 1
    *batch, height, width = map(int, re.search(r"\[(.*?)\]", i.shape)[1].split(","))
    return 1 if height == width else math.prod(batch)


def _fused_bytes(body):
    """A fusion reads only the slices that it takes, and writes only the part that it updates."""

    def read(name):
        parts = []
        for own, i in body.items():
            if name not in i.operands:
                continue
            if i.operation == "bitcast":
                parts.append(read(own))
            elif i.operation in ("slice", "dynamic-slice", "gather") and i.operands[0] == name:
                parts.append(i.bytes)
            elif i.operation != "dynamic-update-slice" or i.operands[0] != name:
                return body[name].bytes
        return min(sum(parts), body[name].bytes)

    def written(i):
        if i.operation in ("tuple", "bitcast"):
            return sum(written(body[operand]) for operand in i.operands)
        return body[i.operands[1]].bytes if i.operation == "dynamic-update-slice" else i.bytes

    inputs = [name for name, i in body.items() if i.operation == "parameter"]
    return sum(map(read, inputs)) + written(list(body.values())[-1])
