"""Fusion rules: parse a compiled graph's rule files, and give each rank-step its way of pairing."""

import os
from collections.abc import Sequence
from dataclasses import replace

from tensordrift.errors import InputError
from tensordrift.formats.ascend.names import file_key
from tensordrift.pairing.fusion.graph import Graph
from tensordrift.pairing.fusion.quantisation import unquantised
from tensordrift.pairing.fusion.rule_files import read_rules
from tensordrift.pairing.fusion.ruled import Ruled
from tensordrift.pairing.fusion.unfused import against_unfused
from tensordrift.pairing.narrowing import narrowed
from tensordrift.pairing.parts import RankStep
from tensordrift.pipeline.run import Run


def parse_fusion_rules(run: Run, rank_steps: Sequence[RankStep]) -> list[RankStep]:
    """Return the rank-steps, each with the compiled graph that pairs its ops."""
    request = run.request
    compiled, quantised, unfused = map(_graphs, (request.fusion_rules, request.quant_rules, request.unfused_rules))
    models = list(dict.fromkeys(rank_step.model for rank_step in rank_steps if not rank_step.is_noise))
    pairings = {}
    for model in models:
        if graph := _of_model(compiled or quantised, model, len(models)):
            if compiled and (other := _of_model(quantised, model, len(models))):
                graph = unquantised(graph, other)
            if other := _of_model(unfused, model, len(models)):
                graph = against_unfused(graph, other)
            pairings[model] = narrowed(Ruled(graph, request.ops, run.settings.quantisation), request.elements)
    where = request.fusion_rules or request.quant_rules
    if without := [repr(model or "") for model in models if model not in pairings]:
        known = sorted(name for graph in compiled or quantised for name in graph.names)
        problem = f"No graph in {where} is named as the model {', '.join(without)}. It has: {', '.join(known)}."
        if not pairings:
            raise InputError(f"{problem} Give one model's folder, with its rule file.")
        run.problems.append(problem)
    return [
        each if each.is_noise else replace(each, pairing=pairings.get(each.model, each.pairing)) for each in rank_steps
    ]


def _graphs(path: str | None) -> list[Graph]:
    """Return the graphs of a rule file, or of a folder of them."""
    if path is None or not os.path.isdir(path):
        return [read_rules(path)] if path else []
    names = sorted(name for name in os.listdir(path) if name.lower().endswith(".json") and not name.startswith("."))
    if not names:
        raise InputError(f"The folder {path} holds no .json files. Give a rule file, or a folder with one a model.")
    return [read_rules(f"{path}/{name}") for name in names]


def _of_model(graphs: Sequence[Graph], model: str | None, models: int) -> Graph | None:
    if len(graphs) == models == 1:
        return graphs[0]
    named = [graph for graph in graphs if file_key((model or "").partition("/")[0]) in map(file_key, graph.names)]
    if len(named) > 1:
        raise InputError(f"{named[0].path} and {named[1].path} both describe the model {model!r}. Keep one there.")
    return named[0] if named else None
