"""The order in which loose tensors were computed, as far as their names and the order of their keys tell it."""
