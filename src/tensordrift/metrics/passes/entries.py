"""The passes as C functions, in modules that need nothing from Numba or Python to run.

Run with an entry's name, this writes its machine code to standard output, for the CPU that Numba's variables name.
"""

import os
import sys
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm
from numba import carray, types

from tensordrift.metrics.native import target_machine
from tensordrift.metrics.passes import exact, fast
from tensordrift.metrics.passes.compiled import OPTIONS
from tensordrift.metrics.sums import BLOCK, SUMS, TOTALS

_INT, _FLOAT, _ADDRESS, _RECORD = types.int64, types.float64, types.voidptr, types.CPointer(numba.from_dtype(SUMS))
_RUNTIME = ("NRT_", "numba_", "Py", "_Py")


def _fast(
    t: Any, t_kind: int, g: Any, g_kind: int, scratch: Any, n: int, row: int, t_floor: float, g_floor: float, out: Any
) -> bool:
    target = t_kind, carray(t, n, np.float32), carray(t, n, np.uint16)
    golden = g_kind, carray(g, n, np.float32), carray(g, n, np.uint16)
    sums, blocks = carray(scratch, TOTALS, np.float64), carray(scratch, (5, BLOCK), np.float32)[1:]
    for at in range(TOTALS):
        sums[at] = 0
    return fast.scan(target, golden, blocks, sums, row, (t_floor, g_floor), carray(out, 1)[0])


def _exact(t: Any, g: Any, d: Any, kept: Any, n: int, row: int, t_floor: float, g_floor: float, out: Any) -> bool:
    arrays = carray(t, n), carray(g, n), carray(d, n), carray(kept, n, np.bool_)
    exact.scan(*arrays, row, (t_floor, g_floor), carray(out, 1)[0])
    return True


def _exact_signature(element: Any) -> Any:
    return _INT(*[types.CPointer(element)] * 3, _ADDRESS, _INT, _INT, _FLOAT, _FLOAT, _RECORD)


_ENTRIES = {
    "fast": (_fast, _INT(_ADDRESS, _INT, _ADDRESS, _INT, _ADDRESS, _INT, _INT, _FLOAT, _FLOAT, _RECORD)),
    "exact_real": (_exact, _exact_signature(types.float64)),
    "exact_complex": (_exact, _exact_signature(types.complex128)),
}


def standalone_module(name: str) -> Any:
    """An optimised LLVM module that exports one entry under its name."""
    function, signature = _ENTRIES[name]
    compiled = numba.cfunc(signature, **OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = name
    # The passes neither allocate nor raise, so the calls into Numba's runtime that remain are never reached.
    imported = {function.name for function in module.functions if function.is_declaration}
    unreached = sorted(symbol for symbol in imported if symbol.startswith(_RUNTIME))
    assert not any("alloc" in symbol for symbol in unreached), "a pass allocates memory"
    traps = "".join(f"define void @{symbol}() {{ call void @llvm.trap() unreachable }}\n" for symbol in unreached)
    module.link_in(llvm.parse_assembly(f"declare void @llvm.trap()\n{traps}"))
    return module


if __name__ == "__main__":
    machine = target_machine(os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"])
    sys.stdout.buffer.write(machine.emit_object(standalone_module(sys.argv[1])))
