"""What `tensordrift msprobe` takes and writes: msprobe's flags, and its files made from a stored run."""
