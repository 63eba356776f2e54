"""What follows from the two runs' own accounts of themselves: how their ranks go together, and where they differ."""

from tensordrift.formats.records import Dump, Setup
from tensordrift.vocabulary import AUTO

_DATA_PARALLEL = {"DDP", "FSDP2", "replicated"}
_MEGATRON = "Megatron tensor"
_SHOWN = 40  # characters: a commit


def described(setup: Setup) -> dict[str, str]:
    """Return the items of `runs.target_environment` or `runs.golden_environment`."""
    parallelism = ", ".join(f"{kind} {count}" for kind, count in setup.parallelism.items()) or "none"
    own = {**setup.environment, "parallelism": parallelism} if setup.environment else {}
    return {**own, **setup.labels}


def differences(target: Dump, golden: Dump) -> list[str]:
    """Return a note on what differs between the two runs, if both tell."""
    if not (target.setup and golden.setup and target.setup.environment and golden.setup.environment):
        return []
    ours, theirs = described(target.setup), described(golden.setup)
    # A library that only one run has imported says little.
    keys = [
        key
        for key in ours | theirs
        if key in ours.keys() & theirs or key in {**target.setup.labels, **golden.setup.labels}
    ]
    pairs = ((key, ours.get(key, "not set"), theirs.get(key, "not set")) for key in keys)
    found = [f"{key} ({own:.{_SHOWN}} against {other:.{_SHOWN}})" for key, own, other in pairs if own != other]
    return [f"The target's run differs from the golden's in {', '.join(found)}."] if found else []


def shards_for(target: Dump, golden: Dump) -> str | None:
    """Return what --shards would say, if the ranks must be joined; or None if they can be compared one by one."""
    ours, theirs = target.setup, golden.setup
    several = [dump for dump in (target, golden) if len({part.rank for part in dump.parts}) > 1]
    if not (ours and theirs and several) or target.one_rank or golden.one_rank:
        return None
    if not all(dump.setup and dump.setup.parallelism for dump in several):
        return None
    kinds = {*ours.parallelism, *theirs.parallelism}
    is_whole = any(setup.parallelism.keys() <= {"DDP"} for setup in (ours, theirs)) and kinds <= _DATA_PARALLEL
    if ours.world_size == theirs.world_size and (is_whole or ours.parallelism == theirs.parallelism):
        return None
    if _MEGATRON in kinds:  # its preset knows only tensor parallelism
        fits = all(setup.parallelism.get(_MEGATRON, 1) == setup.world_size for setup in (ours, theirs))
        return "megatron" if fits else None
    return AUTO
