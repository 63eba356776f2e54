"""Quantised weights: the grid that one lies on, and whether rounding the golden to that grid explains it."""
