"""The files that msaccucmp writes, under its names and with its columns."""
