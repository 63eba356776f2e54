"""The kernel as machine code. Numba compiles it once for this CPU; every later process loads it with LLVM alone.

Importing Numba and reading its own cache takes nearly a second in each worker, which is more than most runs need for
everything else.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from tensordrift import startup
from tensordrift.metrics.code_cache import cached

_POINTER, _INT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
_EXACT = ctypes.CFUNCTYPE(_INT, *[_POINTER] * 4, _INT, _INT, _FLOAT, _FLOAT, _POINTER)
_PROTOTYPES = {
    "fast": ctypes.CFUNCTYPE(_INT, _POINTER, _INT, _POINTER, _INT, _POINTER, _INT, _INT, _FLOAT, _FLOAT, _POINTER),
    "exact_real": _EXACT,
    "exact_complex": _EXACT,
}
_ENGINES: list[Any] = []  # each owns the memory of its code


@cache
def entry(name: str) -> Callable[..., int]:
    """One of the functions in `passes.entries`. Arrays are passed by address."""
    from llvmlite import binding as llvm

    cpu, features = processor()
    code = cached(cache_key(name, cpu, features), lambda: _made(name, cpu, features))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(cpu, features))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _ENGINES.append(engine)
    return _PROTOTYPES[name](engine.get_function_address(name))


def processor() -> tuple[str, str]:
    """The CPU's name and features. Numba's own variables choose another, as a test does to try a plainer one."""
    from llvmlite import binding as llvm

    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if cpu == "generic" else os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
    # Or LLVM leaves half of each register unused.
    return cpu, f"{features},-prefer-256-bit" if "+avx512f" in features else features


def target_machine(cpu: str, features: str) -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=3, jit=True)


def _made(name: str, cpu: str, features: str) -> bytes:
    """Return an entry's code. Most runs that need the fast pass need the exact one, so that is made beside it."""
    with ThreadPoolExecutor(1) as beside:
        if name == "fast":
            startup.explain_wait("Compiling tensordrift for this CPU")
            beside.submit(
                cached, cache_key("exact_real", cpu, features), partial(_compile, "exact_real", cpu, features)
            )
        return _compile(name, cpu, features)


def _compile(name: str, cpu: str, features: str) -> bytes:
    """In a process of its own, since Numba takes its CPU from the environment, once, and keeps much memory."""
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_DISABLE_JIT": "0"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", "tensordrift.metrics.passes.entries", name]
    done = subprocess.run(command, env=environment, capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"The kernel did not compile:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


def cache_key(name: str, cpu: str, features: str) -> str:
    """Return a name that changes with the kernel's source, and with all else that decides its machine code.

    Machines of two architectures may share a home folder, and LLVM calls any CPU that it does not know "generic".
    """
    from llvmlite import binding as llvm

    return f"{name}-{fingerprint(llvm.get_process_triple(), cpu, features, llvm.llvm_version_info)}"


def fingerprint(*platform: object) -> str:
    """It changes with the kernel's source."""
    folder = Path(__file__).parent
    sources = [folder / "sums.py", folder / "masks.py", *sorted((folder / "passes").glob("*.py"))]
    return hashlib.sha256(b"".join([repr(platform).encode(), *map(Path.read_bytes, sources)])).hexdigest()[:20]
