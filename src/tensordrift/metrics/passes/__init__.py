"""The kernel's source, in Numba. It is imported only to be compiled: see `metrics.native`."""
