"""The Prefect server that records a run: choosing, starting and reaching it."""
