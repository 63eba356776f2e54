"""Checkpoints: a reader a format. Each gives global tensors by key, however they were sharded."""
