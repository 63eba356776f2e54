"""The stages, and for each command the function that runs them with no orchestrator."""
