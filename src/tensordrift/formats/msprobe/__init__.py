"""The framework dumps of msprobe (releases 1.2.1, 8.x and 26.x), from PyTorch and MindSpore."""
