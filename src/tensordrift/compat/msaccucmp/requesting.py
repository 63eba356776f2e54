"""From the flags of msaccucmp's `compare` to a request, and to the columns of its table."""

import os
from argparse import Namespace
from pathlib import Path

from tensordrift.compat.msaccucmp.results import KL, METRICS, Columns
from tensordrift.errors import InputError
from tensordrift.pairing.fusion.rule_files import read_rules
from tensordrift.paths import existing
from tensordrift.pipeline.request import Request
from tensordrift.settings import load_settings


def request_for(flags: Namespace) -> tuple[Request, Columns]:
    if flags.mapping and not (flags.fusion_rule_file or flags.quant_fusion_rule_file):
        raise InputError("-map needs rules. Give -f or -q.")
    if flags.op_name is None and (flags.input_tensor, flags.output_tensor) != (None, None):
        raise InputError("-i and -o choose a tensor of one op. Name it with -op.")
    scripts = {path.stem.removeprefix("alg_"): path for path in custom_scripts(flags, "algorithm/alg_*.py")}
    metrics = _metrics(flags.algorithm, [*METRICS, *scripts])
    layouts = custom_scripts(flags, "format_convert/convert_*_to_*.py")
    settings = load_settings(flags.config).model_dump(mode="json")
    request = Request.of(
        flags.my_dump_path,
        flags.golden_dump_path,
        store=flags.store,
        config=settings | {"plugin_arguments": settings["plugin_arguments"] | _arguments(flags.algorithm_options)},
        fusion_rules=flags.fusion_rule_file,
        quant_rules=flags.quant_fusion_rule_file,
        unfused_rules=flags.close_fusion_rule_file,
        ops=flags.op_name or _ids(flags),
        pairs_only=flags.mapping,
        max_elements=None if flags.op_name else flags.max_cmp_size or None,
        kl=KL in metrics and not flags.op_name,
        plugins=[*(scripts[name] for name in metrics if name in scripts), *layouts],
    )
    chosen = bool(flags.range or flags.select)
    return request, Columns(metrics, chosen, flags.overflow_detection or (flags.advisor and not chosen))


def custom_scripts(flags: Namespace, pattern: str) -> list[Path]:
    folder = flags.custom_script_path and existing(flags.custom_script_path, "folder of -c", "a folder of scripts")
    return sorted(Path(folder).glob(pattern)) if folder else []


def _metrics(listed: str, known: list[str]) -> list[str]:
    names = {
        **{name: [name] for name in known},
        **{str(n): [name] for n, name in enumerate(METRICS)},
        "all": [*METRICS],
    }
    words = [word.strip() for word in listed.split(",")]
    if unknown := [word for word in words if word not in names]:
        raise InputError(
            f"-alg has {unknown[0]!r}. Use all, numbers from 0 to 9, or: {', '.join(dict.fromkeys(known))}."
        )
    return list(dict.fromkeys(name for word in words for name in names[word]))


def _arguments(text: str) -> dict[str, dict[str, str]]:
    try:
        entries = (entry.split(":", 1) for entry in text.split(";") if entry.strip())
        return {name.strip(): dict(pair.strip().split("=", 1) for pair in pairs.split(",")) for name, pairs in entries}
    except ValueError as error:
        raise InputError(f'-a {text!r} is not of the form "Name:key=value,key=value;Name:...".') from error


def _ids(flags: Namespace) -> list[int]:
    if not (text := flags.range or flags.select):
        return []
    if not flags.fusion_rule_file or os.path.isdir(flags.fusion_rule_file):
        raise InputError("-r and -s choose ops by their ids in one rule file. Give it with -f.")
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() or (flags.range and word in ("", "-1")) for word in words):
        raise InputError(f"{text!r} is not a list of ids, such as 4,11,3.")
    if flags.select:
        return list(map(int, words))
    ids = {node.id for node in read_rules(existing(flags.fusion_rule_file, "rule file", "a JSON file")).nodes}
    start, end, step = (int(word or default) for word, default in zip([*words, "", ""], (1, -1, 1), strict=False))
    end = max(ids) if end == -1 else end
    if len(words) > 3 or not (1 <= start <= end <= max(ids) and step >= 1) or not ids & {*range(start, end, step), end}:
        raise InputError(f"-r {text} must be start,end,step, with 1 <= start <= end <= {max(ids)} and a step from 1.")
    return sorted(ids & {*range(start, end, step), end})
