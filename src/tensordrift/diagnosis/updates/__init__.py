"""Judging what lies between a backward pass and the next forward one. docs/optimizer.md gives the method."""
