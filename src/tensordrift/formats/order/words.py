"""Names as plain words: `h.3.SelfAttention_output` and `attn_out-3` are both "#3 attn out ".

Each word ends in a space. The number of a layer has a `#`, and stands before the words for the parts of that layer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum, auto

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]{1,18}|[^\W\d_a-zA-Z]+")
_SPELLINGS = {
    "attn": "attention attentions att mha mixer",
    "mlp": "ffn ffns ffw ff feedforward moe",
    "norm": "layernorm rmsnorm",
    "embed": "embedding embeddings embeds embd emb",
    "in": "input inputs",
    "out": "output outputs",
    "q": "query qcur",
    "k": "key kcur",
    "v": "value vcur",
    "resid": "residual",
    "grad": "grads gradient gradients backward bwd dgrad wgrad",
    "": "hook fwd forward",
}
_SPELLED = {other: f"{word} ".lstrip() for word, others in _SPELLINGS.items() for other in others.split()}
_PHRASES = {
    "self attn layer norm ": "norm 1 ",
    "self attn ": "attn ",
    "attn self ": "attn attn ",
    "layer norm ": "norm ",
    "rms norm ": "norm ",
    "feed ": "mlp ",
    "mlp inp ": "resid mid ",
    "inp ": "in ",
    "encoder attn layer norm ": "cross norm ",
    "block sparse mlp ": "mlp ",
}
_PHRASE = re.compile(rf"\b(?:{'|'.join(_PHRASES)})")

_OF_LAYER = re.compile(r"\b(?:layers?|blocks?|blk|resblocks|stages?|h|l) (?:(?:id|idx|index) )?(?=\d)")
# These numbers count runs of a model, or its arguments and results. None is computed from the one before it.
_OF_RUN = re.compile(
    r"\b(samples?|batch|mb|microbatch|seed|case|test|example|prompt|request|req|run|pass|rank|shard|chunk|steps?|iter"
    r"|iteration|epoch|tokens?|pos|frame|image|img|set) (\d+) |^(in|out) (\d+) $"
)
_NUMBER = re.compile(r"(?<![^ ])(@?)(\d+) ")
_NAMES_A_PART = re.compile(r"\b(?:norm|ln|fc|w|linear) $")  # the 1 of ln_1-7
_IN_LAYER = re.compile(r"\b(?:(?:pre|post|cross|in) )*(?:attn|mlp|resid|norm|ln|q|k|v|qkv) ")

_STATE = re.compile(
    r"\b(?:weight|bias|gamma|beta|kernel|running (?:mean|var)|batches tracked|exp avg(?: sq)?|momentum(?: buffer)?"
    r"|inv freq|weight (?:scale(?: inv)?|[gv]|orig)|(?:weight|bias) (?:ih|hh) l \d+|[wb] \d+|qweight|qzeros) $"
    r"|\b(?:params?|parameters?|state dict|optimizer|optim|buffers) |^weights "
)
_NO_STATE = re.compile(r"\b(?:attn|position|routing|router|topk) (?:weight|bias) $|\b(?:mlp|experts \d+) w \d+ $")
_GRAD = re.compile(r"\b(?:main )?grad ")


class Content(Enum):
    ACTIVATION = auto()
    STATE = auto()  # a weight, a buffer, or what an optimizer keeps
    GRADIENT = auto()
    WEIGHT_GRADIENT = auto()


def spelled(name: str) -> str:
    """Return the name's words, each in its one spelling."""
    text = "".join([_SPELLED.get(word, f"{word} ") for word in map(str.lower, _WORD.findall(name))])
    return _PHRASE.sub(lambda found: _PHRASES[found[0]], text)


def content(text: str) -> Content:
    """Return what a tensor holds, by its words."""
    bare = without_grad(text)
    is_state = bool(_STATE.search(bare)) and not _NO_STATE.search(bare)
    if bare == text:
        return Content.STATE if is_state else Content.ACTIVATION
    return Content.WEIGHT_GRADIENT if is_state else Content.GRADIENT


def without_grad(text: str) -> str:
    return _GRAD.sub("", text)


def with_layers(texts: Sequence[str]) -> list[str]:
    """Return the texts with their layer numbers marked: those after a word such as `block`, or else that vary."""
    texts = [_OF_RUN.sub(lambda found: "".join(found.groups("")) + " ", _OF_LAYER.sub("@", text)) for text in texts]
    numbers: dict[str, set[int]] = defaultdict(set)  # by the words before them
    for text in texts:
        for found in _NUMBER.finditer(text):
            numbers[text[: found.start()]].add(int(found[2]))

    def split(text: str) -> tuple[str, int | None, str]:
        for found in _NUMBER.finditer(text):
            before, after = text[: found.start()], text[found.end() :]
            names_a_part = _NAMES_A_PART.search(before) and _NUMBER.search(after)
            if found[1] or (len(numbers[before]) > 1 and not names_a_part):
                return before, int(found[2]), after.replace("@", "")
        return text, None, ""

    parts = list(map(split, texts))
    scopes = _scopes({before: numbers[before] for before, number, _ in parts if number is not None})
    return [
        before if number is None else f"{scopes[before]}#{number} {before.removeprefix(scopes[before])}{after}"
        for before, number, after in parts
    ]


def _scopes(numbers: dict[str, set[int]]) -> dict[str, str]:
    """Return, for the words before each layer number, those that name its stack: none in `attn_norm-0`.

    Names share a stack only if they count equally far. Otherwise each has a counter of its own, as in `conv5`, `fc2`.
    """
    inner = {before: before[: found.start()] for before in numbers if (found := _IN_LAYER.search(before))}
    last = {before: max(found) for before, found in numbers.items()}
    votes = Counter((scope, last[before]) for before, scope in inner.items())
    depths = dict(reversed([stack for stack, _ in votes.most_common()]))
    longest_first = sorted(depths, key=len, reverse=True)

    def scope(before: str) -> str:
        if before in inner:
            return inner[before] if depths[inner[before]] == last[before] else before
        shared = next((each for each in longest_first if before.startswith(each)), None)
        return shared if shared is not None and depths[shared] == last[before] else before

    return {before: scope(before) for before in numbers}
