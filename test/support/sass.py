"""Finding where the assembler has made a kernel read a uniform register that nothing wrote.

ptxas 12.8 can do that to a matrix product's descriptor of shared memory. A run proves little, since the
register may happen to hold a harmless value.
`python test/support/sass.py FOLDER` checks all of a Triton cache.
"""

import collections
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import triton

_LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\S+)([^;]*);", re.MULTILINE)


class Instruction(NamedTuple):
    text: str
    reads: set
    writes: set
    passes_on: bool  # what it reads, by uniform arithmetic or by a spill to an ordinary register
    successors: list  # labels, and None for the next instruction


def disassemble(cubin):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)


def _registers(operand, count=1):
    found = re.findall(r"\b(U?R)(\d+)", operand)
    return {f"{kind}{int(first) + n}" for kind, first in found for n in range(count)}


def _instruction(guard, opcode, rest):
    operands = [operand.strip() for operand in rest.split(",")]
    while (
        len(operands) > 1 and re.fullmatch(r"U?P[\dT]", operands[0]) and opcode.startswith(("ULOP", "R2UR"))
    ):
        operands.pop(0)  # a predicate that it writes too
    has_result = re.fullmatch(r"U?R\d+", operands[0]) and not opcode.startswith(("BRX", "WARPSYNC"))
    writes = (
        _registers(operands.pop(0), 2 if re.search(r"\.(64|WIDE)", opcode) else 1) if has_result else set()
    )
    reads = set()
    for operand in operands:
        if operand.startswith("gdesc"):  # two for the left factor, unless that is in registers, then two more
            in_registers = operand != operands[0]
            reads |= _registers(operand, 4) - (_registers(operand, 2) if in_registers else set())
        else:
            reads |= _registers(operand, 2 if opcode == "UIADD3.64" else 1)
    targets = re.findall(r"\.L\w+", rest) if opcode.startswith(("BRA", "BRX")) else []
    is_conditional = guard or (opcode.startswith("BRA") and len(operands) > 1)
    ends = opcode.startswith(("BRA", "BRX", "EXIT", "RET")) and not is_conditional
    passes_on = opcode == "MOV" or any(name.startswith("U") for name in writes)
    successors = targets if ends else [*targets, None]
    return Instruction(f"{guard}{opcode}{rest}", reads, writes, passes_on, successors)


def unwritten_reads(sass):
    """The instructions that use what some path has not written."""
    code, places = [], {}
    for label, guard, opcode, rest in _LINE.findall(sass):
        if label:
            places[label] = len(code)
        else:
            code.append(_instruction(guard, opcode, rest))
    unwritten, pending = {0: frozenset(_registers("UR0", 64))}, [0]
    while pending:
        place = pending.pop()
        (_, reads, writes, passes_on, successors), before = code[place], unwritten[place]
        after = before | writes if passes_on and reads & before else before - writes
        for label in successors:
            following = place + 1 if label is None else places[label]
            if following < len(code) and not (following in unwritten and after <= unwritten[following]):
                unwritten[following] = after | unwritten.get(following, after)
                pending.append(following)
    return [code[n].text for n in sorted(unwritten) if code[n].reads & unwritten[n] and not code[n].passes_on]


def addresses_with_two_layouts(ptx):
    """What leads ptxas astray. A descriptor is an address plus a constant, whose high half is the layout."""
    layouts = collections.defaultdict(set)
    for address, constant in re.findall(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{19});", ptx):
        layouts[address].add(int(constant) >> 32)
    return [address for address, found in layouts.items() if len(found) > 1]


def faults(ptx, cubin):
    return addresses_with_two_layouts(ptx) + unwritten_reads(disassemble(cubin)) if "wgmma" in ptx else []


def assert_sound(launches):
    for launch in launches:
        code = launch.kernel.warmup(**launch.arguments, **launch.options, grid=launch.grid).asm
        assert not faults(code["ptx"], code["cubin"]), launch.name


def _faults_in_cache(ptx_path):
    return faults(ptx_path.read_text("utf-8"), ptx_path.with_suffix(".cubin").read_bytes())


if __name__ == "__main__":
    paths = [cubin.with_suffix(".ptx") for cubin in Path(sys.argv[1]).rglob("*.cubin")]
    with ProcessPoolExecutor() as pool:
        found = dict(zip(paths, pool.map(_faults_in_cache, paths), strict=True))
    print(f"checked {len(paths)} kernels")
    sys.exit("\n".join(f"{path}: {its[0]}" for path, its in found.items() if its) or None)
