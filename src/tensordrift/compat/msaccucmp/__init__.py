"""What `tensordrift msaccucmp` takes and writes: msaccucmp's flags, and its files with its names and columns."""
