"""Users' mappings: which names go together, and how a tensor is rearranged to meet its partner."""
