"""Sharded runs: the ranks of a step become one trace of whole tensors, each a lazy view over its shards."""
