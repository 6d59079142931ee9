"""Reads scans from NumPy `.npy`, MATLAB `.mat` and HDF5 files, without unpickling anything."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfds_thz.errors import InputError

HDF5_SUFFIXES = (".h5", ".hdf5")
ARRAY_SUFFIXES = (".npy", ".mat", *HDF5_SUFFIXES)
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_SIGNATURE_OFFSETS = (0, 512, 1024, 2048, 4096)
"""The signature follows an optional user block, whose size is a power of two."""
_MATLAB_NUMERIC_CLASSES = {"double", "single", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_MATLAB_COMPLEX_FIELDS = ("real", "imag")


class NotAScanError(InputError):
    """The input is intact, but does not contain exactly one array with the shape of a scan."""


class LazyArray(NamedTuple):
    """An array of which only the header has been read. Rows are on the first axis, as NumPy and MATLAB display them."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def is_array_file(content: bytes) -> bool:
    """Returns True if `content` has the signature of a `.npy`, `.mat` or HDF5 file."""
    return content.startswith((np.lib.format.MAGIC_PREFIX, b"MATLAB")) or _is_hdf5(content)


def _is_hdf5(content: bytes) -> bool:
    return any(content.startswith(_HDF5_SIGNATURE, offset) for offset in _HDF5_SIGNATURE_OFFSETS)


@contextlib.contextmanager
def open_array(content: bytes) -> Iterator[LazyArray]:
    """Yields the only image array in a file. It can be read until the block exits.

    Raises:
      NotAScanError: if the file contains no matrix, or several.
    """
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        yield _open_npy(content)
    elif _is_hdf5(content):
        import h5py  # slow to import, and rarely needed

        with h5py.File(io.BytesIO(content)) as file:
            yield _select_matrix(_list_hdf5_arrays(file, is_mat_file=content.startswith(b"MATLAB")))
    else:
        yield _select_matrix(_list_mat_arrays(content))


def _open_npy(content: bytes) -> LazyArray:
    stream = io.BytesIO(content)
    major_version, _ = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
    shape, _, _ = read_header(stream)
    return LazyArray(shape, lambda: np.load(io.BytesIO(content), allow_pickle=False))


def _list_mat_arrays(content: bytes) -> dict[str, LazyArray]:
    """Returns the numeric top-level variables of a MAT file of version 5 to 7."""
    import scipy.io  # slow to import, and rarely needed

    def make_reader(stream: io.BytesIO, name: str) -> Callable[[], np.ndarray]:
        return lambda: np.asarray(scipy.io.loadmat(stream)[name])

    arrays = {}
    for name, stream in scipy.io.matlab.varmats_from_mat(io.BytesIO(content)):
        # `whosmat` raises TypeError for an object, such as a datetime, string or table, because that has no shape.
        with contextlib.suppress(TypeError):
            ((_, shape, matlab_class),) = scipy.io.whosmat(stream)
            if name and matlab_class in _MATLAB_NUMERIC_CLASSES:  # the unnamed variable holds the objects' data
                arrays[name] = LazyArray(shape, make_reader(stream, name))
    return arrays


def _list_hdf5_arrays(file: Any, is_mat_file: bool) -> dict[str, LazyArray]:
    """Returns the numeric datasets of an `h5py.File` by path. For a MAT 7.3 file, only the top-level variables."""
    import h5py

    arrays = {}

    def add_dataset(path: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset) or (is_mat_file and "/" in path):
            return
        if node.external or node.is_virtual:  # these could read other files
            return
        is_numeric = node.dtype.kind in "uifc" or node.dtype.names == _MATLAB_COMPLEX_FIELDS
        matlab_class = np.bytes_(node.attrs.get("MATLAB_class", "double")).decode()
        if node.shape and is_numeric and matlab_class in _MATLAB_NUMERIC_CLASSES:
            is_column_major = is_mat_file or "MATLAB_class" in node.attrs
            shape = node.shape[::-1] if is_column_major else node.shape
            arrays[path] = LazyArray(shape, lambda: _read_hdf5_dataset(node, is_column_major))

    file.visititems(add_dataset)  # follows neither soft nor external links
    return arrays


def _read_hdf5_dataset(dataset: Any, is_column_major: bool) -> np.ndarray:
    array = np.asarray(dataset[()])
    if array.dtype.names == _MATLAB_COMPLEX_FIELDS:
        array = array["real"] + 1j * array["imag"]
    return array.T if is_column_major else array


def _select_matrix(arrays: Mapping[str, LazyArray]) -> LazyArray:
    """Returns the only matrix. Scalars and vectors, such as a frequency or an axis, are ignored."""
    matrix_names = [name for name, array in arrays.items() if sum(size > 1 for size in array.shape) > 1]
    if not matrix_names:
        raise NotAScanError(
            "the file contains no matrix outside a struct, cell or object; save the scan as a top-level variable"
        )
    if len(matrix_names) > 1:
        raise NotAScanError(f"the file contains several matrices ({', '.join(matrix_names)}); save only the scan")
    return arrays[matrix_names[0]]
