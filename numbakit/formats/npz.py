"""State dicts that `numpy.savez` wrote."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from numbakit.formats.reading import Contents, check_stored, decoding
from numbakit.formats.state_dicts import contents_of


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    with decoding():
        archive = zipfile.ZipFile(path)
    with archive:
        # No CRC covers the directory, where a comment of a wrong length hides the next members.
        if any(b"PK\1\2" in member.comment for member in archive.infolist()):
            raise ValueError("the list of its arrays is damaged")
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        yield contents_of({key: functools.partial(_read, archive, key) for key in keys}, path)


def _read(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with decoding(key), archive.open(f"{key}.npy") as member:
        npy.read_magic(member)
        shape, _, dtype = npy.read_array_header_1_0(member)
    # NumPy allocates whatever the header claims.
    check_stored(key, shape, dtype.itemsize, archive.getinfo(f"{key}.npy").file_size)
    with decoding(key), archive.open(f"{key}.npy") as member:
        array = npy.read_array(member, allow_pickle=False)
        if member.read(1):  # the CRC is compared only at the end
            raise ValueError("it has more bytes than its header calls for")
        return array
