"""Pairing a compiled graph's ops with the framework's original ones, under the compiler's rules."""
