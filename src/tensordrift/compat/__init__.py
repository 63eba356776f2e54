"""The flags, requests and files of the tools that we replace. The readers of their dumps are in `formats`."""
