"""What the stored measurements say of each row: its error, its rounding noise, and the size of its peers."""
