"""Ports of a Llama, with bugs to plant: as an inference engine has it, and as plain arrays."""
