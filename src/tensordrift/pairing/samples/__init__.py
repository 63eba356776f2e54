"""Pairing by samples: the same sequences, in other calls, rows, steps and ranks. docs/samples.md gives the method."""
