"""The peer's own virtual environment: msprobe, torch and transformers, kept apart from ours.

Run this file to create the environment and print the path of its interpreter.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

REQUIREMENTS = Path(__file__).resolve().with_name("requirements-peer.txt")


def peer_python() -> Path:
    """Return the interpreter in $TENSORDRIFT_PEER_VENV (default: benchmarks/.peer), installing what it lacks."""
    folder = Path(os.environ.get("TENSORDRIFT_PEER_VENV") or REQUIREMENTS.with_name(".peer")).resolve()
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    # Written only after pip succeeds, so an interrupted install or a changed pin is installed again.
    installed = folder / REQUIREMENTS.name
    pins = REQUIREMENTS.read_text()
    if not installed.exists() or installed.read_text() != pins:
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS], check=True, stdout=sys.stderr)
        installed.write_text(pins)
    return python


if __name__ == "__main__":
    print(peer_python())
