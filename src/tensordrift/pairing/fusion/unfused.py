"""Fusion on against fusion off: the golden is a device's dump too, of the same model compiled without fusion."""

from dataclasses import replace

from tensordrift.pairing.fusion.graph import Edge, Graph, Node, Output, Source


def against_unfused(fused: Graph, unfused: Graph) -> Graph:
    """The fused graph, with the unfused graph's ops in place of the framework's."""
    holders = {original: node.name for node in unfused.nodes for original in node.originals}
    tensors = {
        origin: Edge(node.name, number)
        for node in unfused.nodes
        for number, output in enumerate(node.outputs)
        if not node.passes_through and (origin := Source(node, number, output).origin)
    }

    def output(source: Source) -> Output:
        if source.origin in tensors:
            return replace(source.output, origin=tensors[source.origin].op, origin_output=tensors[source.origin].output)
        # An unfused op of this name gives some other tensor.
        return replace(source.output, origin="") if source.output.origin in unfused.by_name else source.output

    def rewritten(node: Node) -> Node:
        originals = tuple(dict.fromkeys(holders[name] for name in node.originals if name in holders))
        outputs = tuple(output(Source(node, *numbered)) for numbered in enumerate(node.outputs))
        return replace(node, originals=originals or node.originals, outputs=outputs)

    return fused.with_nodes(map(rewritten, fused.nodes))
