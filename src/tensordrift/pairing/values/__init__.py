"""Pairing by values: `--mapping auto`. Both runs had the same input, so partners have nearly the same values."""
