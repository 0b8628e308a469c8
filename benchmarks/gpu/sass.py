"""Reads a compiled kernel's machine code, for the faults that no run of the interpreter can show."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

# Their first register is one that they read.
READERS = ("ST", "RED", "LDGSTS", "BAR", "WARPSYNC", "BRX", "NANOSLEEP", "ATOMS.POPC")
MOST_GROUPS = 8  # of wgmmas that are told apart; a wait can name no more


class Instruction(NamedTuple):
    address: int
    predicated: bool
    opcode: str
    operands: list[str]

    def __str__(self) -> str:
        return f"{self.address:04x}: {self.opcode} {', '.join(self.operands)}"


def dump(kernel: Any, option: str) -> str:
    """What cuobjdump prints, such as for -sass."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tools = {"PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, env=tools, capture_output=True, text=True, check=True).stdout


def resources(kernel: Any) -> dict[str, int]:
    """A thread's registers, and its bytes of stack, which is where spilled registers go."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(kernel, "--dump-resource-usage")))
    return {"registers": int(usage["REG"]), "stack": int(usage["STACK"])}


def kernel_hazards(kernel: Any) -> list[str]:
    return wgmma_hazards(dump(kernel, "-sass")) if "wgmma.mma_async" in kernel.asm["ptx"] else []


def wgmma_hazards(sass: str) -> list[str]:
    """The instructions that overwrite a register which an unfinished wgmma may still read, on any path.

    A wgmma may take its first operand from four registers, and reads them until a wait retires its group. ptxas before
    13.3 can give them to another value sooner (Triton's issue 9433), above all in a loop that leaves a group running.
    """
    code = _parse(sass)
    places = {instruction.address: place for place, instruction in enumerate(code)}
    # The registers that each unfinished group reads, the newest first. The first is the group that is still open.
    start: tuple[frozenset[int], ...] = (frozenset(),)
    todo, seen, hazards = [(0, start)], set(), set()
    while todo:
        if (state := todo.pop()) in seen or state[0] == len(code):
            continue
        seen.add(state)
        place, groups = state
        instruction = code[place]
        if any(_written(instruction) & group for group in groups):
            hazards.add(str(instruction))
        groups = _after(instruction, groups)
        if instruction.opcode.startswith("BRA"):
            todo.append((places[int(instruction.operands[-1], 16)], groups))
        leaves = instruction.opcode in ("BRA", "EXIT") and len(instruction.operands) < 2
        if instruction.predicated or not leaves:
            todo.append((place + 1, groups))
    return sorted(hazards)


def _parse(sass: str) -> list[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*([^;]*);", sass)
    return [
        Instruction(int(address, 16), bool(predicate), opcode, [each.strip() for each in rest.split(",") if each])
        for address, predicate, opcode, rest in lines
    ]


def _after(instruction: Instruction, groups: tuple[frozenset[int], ...]) -> tuple[frozenset[int], ...]:
    if "GMMA" in instruction.opcode:
        groups = (groups[0] | _registers(instruction.operands[1], 4), *groups[1:])
        if instruction.operands[-1] == "gsb0":  # it closes its group
            groups = (frozenset(), *groups[: MOST_GROUPS - 1], frozenset().union(*groups[MOST_GROUPS - 1 :]))
    elif instruction.opcode.startswith("WARPGROUP.DEPBAR") and not instruction.predicated:
        groups = groups[: 1 + int(instruction.operands[1], 16)]
    return groups


def _written(instruction: Instruction) -> frozenset[int]:
    opcode, operands = instruction.opcode, instruction.operands
    if not operands or opcode.startswith(READERS) or "SETP" in opcode:
        return frozenset()
    if opcode.startswith(("SHFL", "ATOM", "LOP3")) and re.fullmatch(r"P[T\d]", operands[0]):
        operands = operands[1:]  # they may give a predicate first
    flags, count = set(opcode.split(".")), 1
    if shape := re.search(r"GMMA\.64x(\d+)x", opcode):
        count = int(shape[1]) // 2
    elif "LDSM" in flags:
        count = 4 if "4" in flags else 2 if "2" in flags else 1
    elif flags & {"128", "HMMA"}:
        count = 4
    elif flags & {"64", "WIDE", "CS2R"} and "32" not in flags:
        count = 2
    return _registers(operands[0], count)


def _registers(operand: str, count: int) -> frozenset[int]:
    found = re.match(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())
