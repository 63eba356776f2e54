"""Whatever reads the values of a pair a second time."""
