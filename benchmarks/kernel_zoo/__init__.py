"""A second zoo of dump pairs. Each fault lies inside one kernel, and is sized against that op's own rounding."""
