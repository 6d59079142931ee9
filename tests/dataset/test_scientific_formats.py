"""Scan files as instruments, NumPy and MATLAB save them: TIFF, deep colour, HDF5 and MAT files with objects."""

import io
import struct

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tests.dataset.test_images import encode_hdf5_mat, encode_image, encode_mat, encode_npy
from tests.support import convert_to_pixels, run_python
from tfds_thz import InputError
from tfds_thz.scans import images
from tfds_thz.scans.images import decode_image_bytes, decode_scan, read_scan_size

GREY = np.random.default_rng(0).integers(0, 256, (40, 32), dtype=np.uint8)
GREY[0, :8] = 255
GREY_12_BIT = GREY.astype(np.uint16) * 16
ALPHA_16_BIT = np.full_like(GREY_12_BIT, 65535)
PREVIEW = GREY[::4, ::4]
GREY_COLORMAP = np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))


def encode_tiff_pages(*pages, **file_options):
    """Returns a TIFF file. Each page is an array and the keyword arguments of `TiffWriter.write`."""
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, **file_options) as writer:
        for array, options in pages:
            writer.write(array, metadata=None, **options)
    return buffer.getvalue()


def encode_tiff(array, **options):
    return encode_tiff_pages((array, options))


def encode_hdf5(datasets, **file_options):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", **file_options) as file:
        for path, value in datasets.items():
            file[path] = value
    return buffer.getvalue()


def encode_matlab_object(name):
    """Returns a MAT 5 variable of the opaque class, which MATLAB uses for datetime, string, table and groundTruth."""

    def encode_element(data_type, payload):
        return struct.pack("<II", data_type, len(payload)) + payload + bytes(-len(payload) % 8)

    array_flags = encode_element(6, struct.pack("<II", 17, 0))
    names = b"".join(encode_element(1, text) for text in (name.encode(), b"MCOS", b"datetime"))
    object_reference = encode_mat(reference=np.ones((6, 1), np.uint32))[128:]
    return encode_element(14, array_flags + names + object_reference)


def overwrite_tiff_tags(content, **values):
    buffer = io.BytesIO(content)
    with tifffile.TiffFile(buffer) as file:
        for name, value in values.items():
            file.pages.first.tags[name].overwrite(value)
    return buffer.getvalue()


RGB_12_BIT = np.dstack([GREY_12_BIT] * 3)
VALID_FILES = {
    "grey and alpha PNG": imagecodecs.png_encode(np.dstack([GREY_12_BIT, ALPHA_16_BIT])),
    "RGBA PNG": imagecodecs.png_encode(np.dstack([RGB_12_BIT, ALPHA_16_BIT])),
    "RGB JPEG 2000": imagecodecs.jpeg2k_encode(RGB_12_BIT, reversible=True),
    "binary PPM": b"P6 32 40 65535\n" + RGB_12_BIT.astype(">u2").tobytes(),
    "plain PPM": b"P3 32 40 65535\n" + " ".join(map(str, RGB_12_BIT.ravel())).encode(),
    "float64 TIFF": encode_tiff(GREY * 1e-3),
    "float16 TIFF": encode_tiff(GREY.astype(np.float16)),
    "uint32 TIFF": encode_tiff(GREY.astype(np.uint32) << 24),
    "packed 14-bit TIFF": encode_tiff(GREY_12_BIT * 4, bitspersample=14),
    "packed white-is-zero TIFF": encode_tiff(4095 - GREY_12_BIT, bitspersample=12, photometric="miniswhite"),
    "8-bit white-is-zero TIFF": encode_tiff(255 - GREY, photometric="miniswhite"),
    "grey and alpha TIFF": encode_tiff(
        np.dstack([GREY_12_BIT, ALPHA_16_BIT]), photometric="minisblack", extrasamples=["unassalpha"]
    ),
    "planar RGB TIFF": encode_tiff(np.stack([GREY_12_BIT] * 3), photometric="rgb", planarconfig="separate"),
    "compressed planar RGB TIFF": encode_tiff(
        np.stack([GREY_12_BIT] * 3), photometric="rgb", planarconfig="separate", compression="lzw"
    ),
    "tiled TIFF": encode_tiff(GREY_12_BIT, tile=(16, 16), compression="zstd"),
    "JPEG 2000 in TIFF": encode_tiff(GREY_12_BIT, compression="jpeg2000", compressionargs={"reversible": True}),
    "big-endian BigTIFF": encode_tiff_pages((GREY_12_BIT, {}), bigtiff=True, byteorder=">"),
    "preview before the scan": encode_tiff_pages((PREVIEW, {"subfiletype": 1}), (GREY, {})),
    "preview after the scan": encode_tiff_pages((GREY, {}), (PREVIEW, {"subfiletype": 1})),
    "scan in a SubIFD": encode_tiff_pages((PREVIEW, {"subfiletype": 1, "subifds": 1}), (GREY_12_BIT, {})),
    "preview in a SubIFD": encode_tiff_pages((GREY, {"subifds": 1}), (PREVIEW, {})),
    "palette after a preview": encode_tiff_pages((PREVIEW, {"subfiletype": 1}), (GREY, {"colormap": GREY_COLORMAP})),
    "transparency mask": encode_tiff_pages((GREY, {}), (GREY > 0, {"subfiletype": 4, "photometric": "mask"})),
    "only page marked as reduced": encode_tiff(GREY, subfiletype=1),
    "HDF5": encode_hdf5({"image": GREY * 0.5}),
    "HDF5 with groups": encode_hdf5({"entry/data/scan": GREY, "entry/x": np.arange(32), "title": "a", "empty": []}),
    "HDF5 with a user block": encode_hdf5({"image": GREY}, userblock_size=1024),
    "MAT with an object": encode_mat(scan=GREY * 1.0) + encode_matlab_object("acquired"),
    "MAT 7.3": encode_hdf5_mat(scan=GREY * 1.0, **{"#refs#/a": PREVIEW * 1.0}),
    "npy": encode_npy(GREY[..., None]),
    "BMP": encode_image(Image.fromarray(GREY), "BMP"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_file_decodes_to_expected_pixels(name):
    np.testing.assert_array_equal(decode_scan(VALID_FILES[name], "a"), GREY)


@pytest.mark.parametrize("name", VALID_FILES)
def test_size_is_read_and_limited_without_decoding(name, monkeypatch):
    def fail_decoding(*args, **kwargs):
        pytest.fail("the pixels were decoded")

    for decoder in (
        "tifffile.TiffPage.asarray",
        "PIL.ImageFile.ImageFile.load",
        "imagecodecs.png_decode",
        "imagecodecs.jpeg2k_decode",
        "h5py.Dataset.__getitem__",
        "scipy.io.loadmat",
        "numpy.load",
    ):
        monkeypatch.setattr(decoder, fail_decoding)
    assert read_scan_size(VALID_FILES[name], "a") == GREY.shape
    monkeypatch.setattr(images, "MAX_PIXELS", GREY.size - 1)
    for function in (read_scan_size, decode_scan):
        with pytest.raises(InputError, match=r"a: .*32 × 40 pixels is over the limit"):
            function(VALID_FILES[name], "a")


@pytest.mark.parametrize("name", ["grey and alpha PNG", "binary PPM", "scan in a SubIFD", "preview before the scan"])
def test_unloaded_pillow_image_decodes_like_its_file(name):
    np.testing.assert_array_equal(convert_to_pixels(Image.open(io.BytesIO(VALID_FILES[name]))), GREY)


def test_loaded_preview_is_rejected():
    image = Image.open(io.BytesIO(VALID_FILES["scan in a SubIFD"]))
    image.load()
    with pytest.raises(InputError, match="only the preview"):
        convert_to_pixels(image)


@pytest.mark.parametrize("orientation", range(10))
def test_tiff_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    expected = decode_image_bytes(encode_image(Image.fromarray(GREY), exif=exif), "a", 2)
    decoded = decode_image_bytes(encode_tiff(GREY * 1.0, extratags=[(274, "H", 1, orientation, True)]), "a", 2)
    np.testing.assert_array_equal(decoded.pixels, expected.pixels)
    assert decoded.orientation == expected.orientation


def test_12_bit_jpeg_in_tiff_is_decoded():
    content = encode_tiff(GREY_12_BIT, compression="jpeg", compressionargs={"level": 100})
    np.testing.assert_allclose(decode_scan(content, "a").astype(int), GREY, atol=1)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (VALID_FILES["grey and alpha PNG"], GREY // 16),
        (encode_tiff(RGB_12_BIT), GREY // 16),
        (encode_tiff(GREY.astype(np.uint16) * 257, photometric="miniswhite"), GREY),
        (VALID_FILES["8-bit white-is-zero TIFF"], GREY),
    ],
    ids=["grey and alpha PNG", "16-bit RGB TIFF", "16-bit white-is-zero TIFF", "8-bit white-is-zero TIFF"],
)
def test_intensity_rule_1_keeps_the_pixels_that_its_models_were_trained_on(content, expected):
    np.testing.assert_array_equal(decode_scan(content, "a", 1), expected)


STRIPPED_TIFF = encode_tiff(GREY, compression="lzw", rowsperstrip=20)
INVALID_FILES = {
    "channel stack": (encode_tiff(RGB_12_BIT, photometric="minisblack", planarconfig="contig"), "a stack of shape"),
    "two scans": (encode_tiff_pages((PREVIEW, {"subfiletype": 1}), (GREY, {}), (GREY, {})), "several pages"),
    "two previews": (encode_tiff_pages(*[(PREVIEW, {"subfiletype": 1})] * 2), "only previews"),
    "complex TIFF": (encode_tiff(GREY * 1j), "np.abs"),
    "empty strip": (overwrite_tiff_tags(STRIPPED_TIFF, StripByteCounts=(0, 0)), "truncated"),
    "short strip": (overwrite_tiff_tags(STRIPPED_TIFF, StripByteCounts=(100, 100)), "truncated"),
    "oversized tile": (
        overwrite_tiff_tags(VALID_FILES["tiled TIFF"], TileWidth=2**14, TileLength=2**14),
        "a tile is over the limit",
    ),
    "embedded image larger than its page": (
        overwrite_tiff_tags(encode_tiff(GREY_12_BIT, compression="png"), ImageWidth=4),
        "corrupt",
    ),
    "16-bit SGI": (encode_image(Image.fromarray(GREY), "SGI", bpc=2), "low byte"),
    "two HDF5 matrices": (encode_hdf5({"front": GREY, "raw/back": GREY}), r"several matrices \(front, raw/back\)"),
    "MAT with only an object": (encode_mat() + encode_matlab_object("gTruth"), "no matrix"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_raises_specific_error(name):
    content, message = INVALID_FILES[name]
    with pytest.raises(InputError, match=f"a: .*{message}"):
        decode_scan(content, "a")


def test_hdf5_links_to_other_files_are_not_followed(tmp_path):
    other_path = tmp_path / "other.h5"
    other_path.write_bytes(VALID_FILES["HDF5"])
    with pytest.raises(InputError, match="no matrix"):
        decode_scan(encode_hdf5({"image": h5py.ExternalLink(str(other_path), "image")}), "a")


@pytest.mark.parametrize(
    "content",
    [
        STRIPPED_TIFF,
        encode_tiff(GREY, tile=(16, 16)),
        encode_tiff_pages((GREY, {}), (GREY, {})),
        VALID_FILES["scan in a SubIFD"],
        VALID_FILES["preview before the scan"],
    ],
    ids=["strips", "tiles", "two pages", "SubIFD", "preview"],
)
def test_partly_written_tiff_is_rejected_without_log_records(content, caplog):
    for length in range(8, len(content) - 200, 37):
        with pytest.raises(InputError):
            decode_scan(content[:length], "a")
    assert caplog.records == []


def test_decoding_a_png_imports_no_other_decoder():
    result = run_python(
        "-c",
        "import sys, numpy\nfrom tfds_thz.scans.images import decode_scan, encode_png\n"
        "decode_scan(encode_png(numpy.eye(9, dtype='uint8')), 'a')\n"
        "print([name for name in ('tifffile', 'imagecodecs', 'h5py', 'scipy') if name in sys.modules])",
    )
    assert result.stdout == "[]\n", result.stderr
