"""The results and input data that Polygraphy saves as JSON."""
