"""Inline PTX for Triton's interpreter, which has none. Its instructions follow the PTX manual."""

from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

WORD = 0xFFFFFFFF
LANE = 5  # Every element is taken to be in this lane.
SPECIAL_REGISTERS = {"%lanemask_lt": (1 << LANE) - 1, "%lanemask_gt": WORD & -(2 << LANE)}


def lop3(a, b, c, truth_table):
    result = 0
    for entry in range(8):
        if truth_table >> entry & 1:
            result |= (a if entry & 4 else ~a) & (b if entry & 2 else ~b) & (c if entry & 1 else ~c)
    return result & WORD


def prmt(a, b, selectors):
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (np.where(selector & 4, b, a) >> 8 * (selector & 3)) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


INSTRUCTIONS = {"mov.u32": lambda a: a, "lop3.b32": lop3, "prmt.b32": prmt}


def create_inline_asm(builder, text, constraints, operands, types, is_pure, pack):
    """It stands in for the interpreter's method of this name, for code whose one result is an int32."""
    registers = dict(SPECIAL_REGISTERS)
    for index, operand in enumerate(operands, start=1):
        registers[f"${index}"] = operand.data.astype(np.int64) & WORD
    for statement in text.strip("{}").split(";")[:-1]:
        name, target, *sources = statement.replace(",", " ").split()
        if name != ".reg":
            values = [int(source, 16) if source.startswith("0x") else registers[source] for source in sources]
            registers[target] = INSTRUCTIONS[name](*values)
    handle = interpreter.TensorHandle(registers["$0"].astype(np.uint32).view(np.int32), tl.int32)
    return SimpleNamespace(get_result=lambda index: handle)
