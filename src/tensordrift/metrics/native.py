"""The kernel as machine code. Numba compiles it once for this CPU; every later process loads it with LLVM alone.

Importing Numba and reading its own cache takes nearly a second in each worker, which is more than most runs need for
everything else. The code is kept in the user's cache folder, so a read-only installation works too.
"""

import ctypes
import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

_POINTER, _INT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
_EXACT = ctypes.CFUNCTYPE(_INT, *[_POINTER] * 4, _INT, _INT, _FLOAT, _FLOAT, _POINTER)
_PROTOTYPES = {
    "fast": ctypes.CFUNCTYPE(_INT, _POINTER, _INT, _POINTER, _INT, _POINTER, _INT, _INT, _FLOAT, _POINTER),
    "exact_real": _EXACT,
    "exact_complex": _EXACT,
}
_DIGEST = hashlib.sha256().digest_size
_ENGINES: list[Any] = []  # each owns the memory of its code


@cache
def entry(name: str) -> Callable[..., int]:
    """One of the functions in `passes.entries`. Arrays are passed by address."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Numba's own variables choose another CPU, as a test does to try one with no vector extensions.
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = "" if cpu == "generic" else os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=3, jit=True)
    code = _cached(f"{name}-{_fingerprint(cpu, features, llvm.llvm_version_info)}", lambda: _compile(name, machine))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _ENGINES.append(engine)
    return _PROTOTYPES[name](engine.get_function_address(name))


def _compile(name: str, machine: Any) -> bytes:
    from tensordrift.metrics.passes.entries import standalone_module

    return bytes(machine.emit_object(standalone_module(name)))


def _fingerprint(*platform: object) -> str:
    folder = Path(__file__).parent
    sources = [folder / "sums.py", folder / "masks.py", *sorted((folder / "passes").glob("*.py"))]
    return hashlib.sha256(b"".join([repr(platform).encode(), *map(Path.read_bytes, sources)])).hexdigest()[:20]


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    """A file holds its own digest first, so that a cut or damaged one is made again, and never run."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tensordrift", f"{key}.o")
    with _turn(path):
        with suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST]:
                return content[_DIGEST:]
        code = make()
        with suppress(OSError):  # with nowhere to write, every process compiles
            path.write_bytes(hashlib.sha256(code).digest() + code)
        return code


@contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Workers that start together wait for the first to compile."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield
