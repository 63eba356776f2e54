"""Ascend graph-mode dumps: a file an op on the device, and a file a tensor in the framework."""
