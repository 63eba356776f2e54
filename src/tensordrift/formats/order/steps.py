"""When the parts of a model run, by the words that the field has for them. Words are spelled as in words.py."""

import re
from functools import lru_cache
from typing import NamedTuple


class Step(NamedTuple):
    """One part among its siblings. Of two parts whose times overlap, either may have run first."""

    latest: float
    earliest: float
    inside: str  # the table for the rest of the name
    word: str = ""  # tells apart parts that have the same times


def _table(*rows: tuple[str, float | tuple[float, float], str]) -> list[tuple[re.Pattern[str], Step]]:
    """A row has a pattern for the start of a name, a time or a span, and the table for the rest. The first counts."""
    spans = [time if isinstance(time, tuple) else (time, time) for _, time, _ in rows]
    return [(re.compile(row[0]), Step(span[1], span[0], row[2])) for row, span in zip(rows, spans, strict=True)]


MODEL, LAYER, _ATTENTION, _MLP, _PART = "model", "layer", "attention", "mlp", "part"
STACK = Step(50, 50, LAYER)  # the numbered layers of a model
NUMBERED = Step(97, 97, LAYER)  # the items of a Sequential, or of a tuple of outputs
_UNKNOWN = 1, 97
_ENDS = ("$", 99, _PART), (r"out (?=(\d+ )*$)", 98, _PART), (r"(in|args|kwargs) (?=(\d+ )*$)", 0, _PART)
_PROJ = "(proj )?"

_TABLES = {
    MODEL: _table(
        ("$", 99, _PART),
        (r"(lm head|embed out|unembed|out (layer|proj)|classifier|cls|head|score) ", 70, _PART),
        (r"((word )?embed (norm|dropout)|norm embed|drop) $", (10, 13), _PART),
        (r"(wte|(in |tok |token |word |patch )?embed( tokens| in)?|shared|stem|embedder) (?!positions)", 10, _PART),
        (r"(wpe|embed positions|(pos|position|positional) embed) ", 11, _PART),
        (r"(rotary (pos )?embed|rope) ", 12, _PART),
        (r"((ln|norm) pre|pre (norm|ln|layrnorm)) ", 13, _PART),
        (r"(in|x|pixel values|tokens|(token|position) ids|attn mask|labels|prompt)\d* (ids )?$", 0, _PART),
        (r"(vision|visual|vit|audio) ((tower|model|encoder) )?", 20, MODEL),
        (r"(multi modal projector|mm projector|connector) ", 25, _PART),
        (r"(encoder|enc|down) ", (30, 50), MODEL),
        (r"(mid|middle|bottleneck) ", 51, MODEL),
        (r"(decoder|dec|up|language model|llm) ", 52, MODEL),
        (r"(model |transformer )?((final|result|out|post|last) )?(norm|ln)( f| final| post| out)? ", 60, _PART),
        (r"(last|final) hidden (states? )?", 61, _PART),
        (r"(pooler|pooled|avgpool|merger) ", 65, _PART),
        (r"([^#]* )?logits (?!.*#)", 75, _PART),
        (r"([^#]* )?(log ?probs|probs|probabilities|preds?|predictions?) (?!.*#)", 80, _PART),
        (r"((result|final|model) )?out\d* $", (60, 85), _PART),
        (r"([^#]* )?loss (?!.*#)", 90, _PART),
    ),
    LAYER: _table(
        *_ENDS,
        (r"(resid pre|attn in) $", 1, _PART),
        (r"(in norm|(pre )?attn norm|ln 1|ln attn|norm before) ", 5, _PART),
        (r"norm 1 ", (5, 31), _PART),  # before the attention in some models, and after it in others
        (r"(post attn norm|attn post norm) ", 35, _PART),
        (r"(resid mid|attn resid|post attn resid) $", (32, 37), _PART),
        (r"mlp in $", (37, 55), _PART),  # before the norm, or after it
        (r"cross norm ", (38, 41), _PART),
        (r"(cross ?attn|encoder attn|enc dec attn) ", 40, _ATTENTION),
        (r"attn |(?=(q|k|v|o|qkv|kq|kqv) )", 20, _ATTENTION),
        (r"((pre )?mlp norm|ln 2|ln mlp|norm after) ", 50, _PART),
        (r"(norm 2|final norm) ", (36, 85), _PART),
        (r"(post mlp norm|mlp post norm) ", 80, _PART),
        (r"(resid post|(post )?mlp resid|l out|layer out|block out) $", 98, _PART),
        (
            r"(mlp|dense relu dense) |(?=(intermediate|fc [12]|linear [12]|activation|gate|up|down|router|experts) )",
            60,
            _MLP,
        ),
        (r"out ", 90, _PART),
    ),
    _ATTENTION: _table(
        *_ENDS,
        (rf"(qkv|q k v|c attn|linear qkv|wqkv|in proj) {_PROJ}", 10, _PART),
        (r"(q norm) ", 20, _PART),
        (r"(k norm) ", 21, _PART),
        (r"(q rope|q rot|rot q) ", 30, _PART),
        (r"(k rope|k rot|rot k) ", 31, _PART),
        (r"(rotary embed|rope) ", (1, 32), _PART),
        (rf"(q|wq) {_PROJ}", 11, _PART),
        (rf"(k|wk) {_PROJ}", 12, _PART),
        (rf"(v|wv) {_PROJ}", 13, _PART),
        (r"(attn )?(scores?|kq) $", 40, _PART),
        (r"(probs|pattern|weights|softmax|kq soft max|attn drop(out)?) ", 50, _PART),
        (r"(core attn|attn|context|ctx|kqv|z) ", 60, _ATTENTION),
        (r"(o proj|o|out proj|wo|c proj|linear proj|proj|dense) (?!drop)", 70, _PART),
        (r"(out|resid dropout|proj drop) ", 80, _PART),
    ),
    _MLP: _table(
        *_ENDS,
        (r"(router|gate in) ", 5, _PART),
        (rf"(gate up|(linear )?fc 1|linear 1|c fc|dense h to 4 h|intermediate|wi) {_PROJ}", 10, _PART),
        (rf"(gate|w 1) {_PROJ}", 11, _PART),
        (rf"(up|w 3) {_PROJ}", 21, _PART),
        (r"(act fn|activation fn|activation|act|gelu|silu|relu|swiglu) ", 25, _PART),
        (r"experts ", 30, _PART),
        (rf"(down|w 2|(linear )?fc 2|linear 2|c proj|dense 4 h to h|wo) {_PROJ}", 40, _PART),
        (r"dropout ", (26, 50), _PART),
    ),
    _PART: _table(
        *_ENDS,
        ("weight $", 2, _PART),
        ("bias $", 3, _PART),
        (r"(word embed|dense|proj) ", 10, _PART),
        (r"(token type|position) embed ", 11, _PART),
    ),
}


@lru_cache(maxsize=4096)
def first_step(text: str, table: str) -> tuple[Step, str] | None:
    """Return the step that the text begins with, and the words after it; None if the table does not know them."""
    for pattern, step in _TABLES[table]:
        if found := pattern.match(text):
            return step, text[found.end() :]
    return None


def unknown_step(word: str) -> Step:
    """Return a step that may have run at any time inside its module. It is listed late, where most lies before it."""
    return Step(_UNKNOWN[1], _UNKNOWN[0], LAYER, word)
