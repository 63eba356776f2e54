"""Computing an op again from its own inputs, which gives its own error. docs/recompute.md has the method."""
