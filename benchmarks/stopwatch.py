"""Runs a command, and writes its seconds, CPU seconds and peak MB to a file: `stopwatch.py FILE COMMAND...`.

A process starts with its parent's peak of memory. So commands are started from this small one, never from a benchmark.
"""

import os
import sys
import time

report, *command = sys.argv[1:]
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(report, "w") as file:
    print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
