import os

# Before NumPy and torch load: the arrays are tiny, and idle threads would spin on the core of the test beside this one.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(name, "1")
