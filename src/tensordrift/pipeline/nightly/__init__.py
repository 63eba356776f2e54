"""Nightly runs: a suite of jobs, each comparing its newest dump with its golden."""
