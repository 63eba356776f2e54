"""Telling what a file in a folder of loose tensors is, where its suffix does not settle it."""

import json
import os
import re
from enum import Enum, auto

from tensordrift.errors import UnreadableError
from tensordrift.files import open_binary
from tensordrift.formats import onnx, text

OF_TENSORS = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".bin")

_HEAD = 4096
_OTHER_SUFFIXES = (
    ".log .md .rst .html .xml .yaml .yml .toml .ini .cfg .conf .py .pyc .ipynb .sh .c .cpp .cu .h .o .a .so .dll .exe "
    ".png .jpg .jpeg .gif .svg .pdf .xlsx .docx .wav .mp4 .onnx .engine .plan .trt .om .tflite .model .cache .prof "
    ".nsys-rep .ncu-rep .db .sqlite .lock .pid .done .md5 .sha256"
)
# A name that ends in one of these words is about the run, though its file may hold only numbers, or bytes.
_ABOUT_THE_RUN = re.compile(
    r"(?<![a-z])(?:logs?|stdout|stderr|readme|notes|config|args|hparams|env|version|pid|port|seed|times?|timings?"
    r"|timestamp|date|elapsed|duration|latency|throughput|perf|profile|done|success|finished|status|exit[_-]?code|latest"
    r"|iteration|shapes?|dims|^core)(?:[_-](?:m?s|us|sec|seconds|rank))?[^a-z]*(?:\.[a-z]+)?$|tfevents"
)
_JSON_NUMBERS = re.compile(r'\s*(?:\{\s*"[^"]*"\s*:\s*)?[\[\s]+-?[0-9]+\.[0-9]')
_CONTROL = re.compile(b"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


class Kind(Enum):
    TENSORS = auto()  # a reader knows it
    RAW = auto()  # bytes that may be a tensor's
    NUMBERS = auto()  # text that holds numbers, in a form or under a suffix that is not read
    OTHER = auto()  # a log, a setting or a marker


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def kind_by_name(path: str) -> Kind | None:
    ending, name = suffix(path), os.path.basename(path).lower()
    if ending in OF_TENSORS:
        return Kind.TENSORS
    if ending in _OTHER_SUFFIXES.split() or (ending != ".pb" and _ABOUT_THE_RUN.search(name)):
        return Kind.OTHER
    return None


def kind_by_content(path: str) -> Kind:
    ending = suffix(path)
    try:
        with open_binary(path) as file:
            head = file.read(_HEAD)
    except UnreadableError:  # reading it will give the cause
        return Kind.TENSORS if ending == ".pb" else Kind.OTHER
    if ending == ".pb":
        return Kind.TENSORS if onnx.is_tensor(head) else Kind.OTHER
    words = head.decode(json.detect_encoding(head), "replace")
    if text.is_numbers(words):
        return Kind.TENSORS if ending in text.SUFFIXES else Kind.NUMBERS
    if ending not in (*text.SUFFIXES, ".json") and (_CONTROL.search(head) or words.count("\ufffd") > len(words) / 4):
        return Kind.RAW
    return Kind.NUMBERS if _JSON_NUMBERS.match(words.removeprefix("tensor(").removeprefix("array(")) else Kind.OTHER
