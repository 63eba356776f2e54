"""The ground floor: dtypes, the bytes of files, and lazy views that are read a box at a time."""
