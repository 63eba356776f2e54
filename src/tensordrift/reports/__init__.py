"""Presenting results. Names and paths come from users' files, and stay plain text everywhere."""
