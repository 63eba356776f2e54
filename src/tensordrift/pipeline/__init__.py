"""The stages of a run as plain functions. `flows/` runs them as Prefect tasks, and `direct` runs them as they are."""
