"""The dumps of SGLang: those of its dumper, a file a value, and those of its forward hooks, a file a pass."""
