"""Record a PyTorch run as safetensors files with a manifest. The only package of ours that imports torch."""

from tensordrift.capturing.session import Capture, capture

__all__ = ["Capture", "capture"]
