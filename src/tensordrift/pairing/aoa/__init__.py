"""AOA, Paddle's language for saying how the tensors of a source checkpoint become those of a destination."""
