"""A region as a file of its own, for an archive that lies inside another file."""

from typing import BinaryIO

from tensordrift.storage import streams
from tensordrift.tensors.regions import Region


def as_file(region: Region) -> BinaryIO:
    return streams.as_file(lambda start, count: region.read(start, count).data, region.size)
