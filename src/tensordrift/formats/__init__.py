"""Readers, one a format. Each finds the parts of a dump and lists their tensors; none loads values."""
