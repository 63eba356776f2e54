"""The files of `msprobe compare` and `msprobe merge_result`, written from a stored run."""
