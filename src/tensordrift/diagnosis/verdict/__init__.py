"""From the rows that fail a check to what a user is told: faults, statuses, problems and notes."""
