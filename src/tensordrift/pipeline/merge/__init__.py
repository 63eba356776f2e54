"""Merging ranks: importing the results of msprobe, joining the runs of several hosts, and choosing what to show."""
