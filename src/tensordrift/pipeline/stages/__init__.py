"""The stages of a comparison, as plain functions. flows/compare.py shows their order."""
