"""The report of a run, as one HTML file that works offline."""
