"""Writing a report where the user asked for it."""

from pathlib import Path

from tensordrift.reports.sheets import replacing


def save(path: Path, content: str) -> Path:
    """Whole or not at all, as a browser or a CI server may be reading it."""
    with replacing(path) as partial:
        partial.write_text(content, "utf-8")
    return path
