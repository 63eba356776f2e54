"""Files that stages hand to each other inside a run's own scratch folder. Users' files are never loaded this way."""

import os
import pickle
from pathlib import Path
from typing import Any


def save(path: Path, value: Any) -> None:
    """Whole or not at all, so that a file which exists is finished work."""
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    with partial.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    partial.replace(path)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
