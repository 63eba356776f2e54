"""What llama.cpp's converter does to a model, so that a GGUF file pairs with the checkpoint that it came from."""
