"""The fault zoo: pairs of dumps, healthy or with one planted fault whose place is known. `make` writes them."""
