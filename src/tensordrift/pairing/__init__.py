"""Deciding what is compared with what, from metadata alone."""
