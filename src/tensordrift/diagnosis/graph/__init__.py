"""The graph of a run: its calls, what feeds what, and when."""
