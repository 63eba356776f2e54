"""Seeded damage to documents and to bytes."""

import copy
import math
import os

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "6"))
ODD_VALUES = [
    *(None, True, 0, -1, 2**31, 2**63, -(2**63) - 1, 10**400, 1.5, 1e308, math.nan, -math.inf),
    *("", " ", "-1", "..", "/", "a\0b", "\ud800", "张量", "²", "x" * 5000, "*", "{n}", "[", "[x]", "\x1b[2J", "x.npy"),
    *([], [[]], [None], [-1], [0], [2**62, 2**62], [1] * 40, ["a", "b"], {}, {"type": "x"}, {"a": {"b": [1]}}),
]
_ODD_BYTES = [b"\0", b"\x01", b"\x7f", b"\x80", b"\xff", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 8, b"\0" * 8]


def mutated(document, random):
    """A copy with one value replaced, removed, moved, or put under another key. Others of its own may replace it."""
    root = [copy.deepcopy(document)]
    places = list(_places(root))
    holder, key = random.choice(places)
    other_holder, other_key = random.choice(places)
    action = "odd" if holder is root else random.choice(["odd", "odd", "odd", "own", "own key", "remove", "rename"])
    if action == "odd":
        holder[key] = copy.deepcopy(random.choice(ODD_VALUES))
    elif action in ("own", "own key"):
        holder[key] = copy.deepcopy(other_holder[other_key]) if action == "own" else other_key
    else:
        value = holder.pop(key)
        if action == "rename" and isinstance(holder, dict):
            holder[random.choice([str(other_key), *(odd for odd in ODD_VALUES if isinstance(odd, str))])] = value
    return root[0]


def mangled(content, random, spared=b""):
    """A copy that is cut short, or has a few bytes changed, added or removed, outside the `spared` ones."""
    start = content.index(spared)
    at = random.randrange(len(content) - len(spared))
    at += len(spared) * (at >= start)
    odd = random.choice([*_ODD_BYTES, *(random.randbytes(1) for _ in range(9)), bytes([content[at] ^ 1])])
    before, after = content[:at], content[at:]
    return random.choice([before, before + odd + after, before + after[1:], *[before + odd + after[len(odd) :]] * 7])


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
