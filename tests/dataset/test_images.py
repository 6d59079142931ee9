"""Decoding of image and array files, and intensity normalization."""

import io
import struct
import zlib
from pathlib import PurePath

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import ExifTags, Image

from tests.support import convert_to_pixels
from tfds_thz import InputError
from tfds_thz.files.sources import is_sidecar_file
from tfds_thz.scans.images import compute_fingerprint, decode_scan

GREY = np.random.default_rng(0).integers(0, 256, (24, 16), dtype=np.uint8)


def encode_image(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def make_reversed_palette_image():
    image = Image.frombytes("P", GREY.shape[::-1], (255 - GREY).tobytes())
    image.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    return image


@pytest.mark.parametrize("file_format", ["PNG", "BMP", "TIFF"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
def test_all_image_modes_decode_to_same_pixels(file_format, mode):
    image = make_reversed_palette_image() if mode == "P" else Image.fromarray(GREY).convert(mode)
    pixels = decode_scan(encode_image(image, file_format), "a.jpg")
    np.testing.assert_array_equal(pixels, GREY)
    assert compute_fingerprint(pixels) == compute_fingerprint(GREY)


@pytest.mark.parametrize(("file_format", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_16_bit_image_is_scaled_to_8_bits(file_format, dtype):
    image = Image.fromarray((GREY.astype(int) * 257).astype(dtype))
    np.testing.assert_array_equal(decode_scan(encode_image(image, file_format), "a"), GREY)


@pytest.mark.parametrize(
    ("file_format", "options", "tolerance"), [("PNG", {}, 0), ("TIFF", {}, 0), ("JPEG", {"quality": 100}, 2)]
)
def test_exif_orientation_is_applied_once(file_format, options, tolerance):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_image(Image.fromarray(np.rot90(GREY)), file_format, exif=exif, **options)
    np.testing.assert_allclose(decode_scan(content, "a").astype(int), GREY, atol=tolerance)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a PNG"),
        (encode_image(Image.fromarray(GREY))[:200], "truncated"),
        (
            encode_image(Image.fromarray(GREY), "TIFF", save_all=True, append_images=[Image.fromarray(GREY)]),
            "several pages",
        ),
        (encode_image(Image.new("1", (8001, 8000))), "over the limit"),
    ],
    ids=["empty", "truncated", "multipage", "oversized"],
)
def test_unreadable_image_error_includes_file_name(content, message):
    with pytest.raises(InputError, match=f"a.png: .*{message}"):
        decode_scan(content, "a.png")


@pytest.mark.parametrize("array", [GREY[..., None], np.dstack([GREY] * 3), GREY / 255, GREY.astype(np.uint16) * 257])
def test_array_shapes_and_dtypes_convert_to_same_pixels(array):
    np.testing.assert_array_equal(convert_to_pixels(array), GREY)


@pytest.mark.parametrize(
    "array", [GREY * 1.0, GREY.astype(int), GREY * np.nan, GREY[0], GREY[:0], np.stack([GREY] * 3)]
)
def test_intensity_rule_1_rejects_unsupported_arrays(array):
    with pytest.raises(InputError, match=r"pixels must be|must have the shape"):
        convert_to_pixels(array, rule=1)


def make_speckle_scan(seed):
    """Returns a scan with a peak of 255 and few bright pixels, like the public scans."""
    values = np.random.default_rng(seed).random((60, 40)) ** 2
    return np.rint(values * 255 / values.max()).astype(np.uint8)


@pytest.mark.parametrize("seed", range(10))
def test_normalization_is_invariant_to_dtype_gain_and_hot_pixels(seed):
    scan = make_speckle_scan(seed)
    rng = np.random.default_rng(seed)
    assert convert_to_pixels(scan) is scan
    for dtype, gain in [(np.uint16, 16), (np.uint16, 1), (np.int32, 1000), (np.float32, 1e-6), (np.float64, 7.3)]:
        raw_values = scan.astype(dtype) * gain
        np.testing.assert_array_equal(convert_to_pixels(raw_values), scan)
        hot_indices = rng.choice(np.flatnonzero(scan < 255), 5, replace=False)
        raw_values.flat[hot_indices] = 255 * gain * rng.uniform(1.5, 15, 5)
        expected = scan.copy()
        expected.flat[hot_indices] = 255
        np.testing.assert_array_equal(convert_to_pixels(raw_values), expected)


def test_dim_scan_is_amplified_only_by_intensity_rule_2():
    dim_scan = make_speckle_scan(0) // 5
    np.testing.assert_array_equal(convert_to_pixels(dim_scan, rule=1), dim_scan)
    dim_scan[0, 0] = 255
    np.testing.assert_array_equal(convert_to_pixels(dim_scan)[1:], dim_scan[1:] * 5)


def test_small_bright_object_is_not_treated_as_hot_pixels():
    scan = np.full((200, 100), 100, np.uint8)
    scan[50:54, 50:54] = 200
    assert np.unique(convert_to_pixels(scan)).tolist() == [128, 255]


def test_blank_frames_stay_blank():
    noise = np.random.default_rng(0).integers(0, 5, (60, 40), dtype=np.uint16)
    np.testing.assert_array_equal(convert_to_pixels(noise), noise)
    assert not convert_to_pixels(np.zeros((60, 40))).any()
    assert np.ptp(convert_to_pixels(np.full((60, 40), 0.1))) == 0


def test_12_bit_values_in_16_bit_colour_png_keep_their_precision():
    def encode_chunk(chunk_type, payload):
        checksum = zlib.crc32(chunk_type + payload)
        return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", checksum)

    rows = (np.dstack([GREY] * 3).astype(int) * 16).astype(">u2")
    header_chunk = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 24, 16, 2, 0, 0, 0))
    data_chunk = encode_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    content = b"\x89PNG\r\n\x1a\n" + header_chunk + data_chunk + encode_chunk(b"IEND", b"")
    np.testing.assert_array_equal(decode_scan(content, "a"), GREY)
    np.testing.assert_array_equal(convert_to_pixels(Image.open(io.BytesIO(content))), GREY)


@pytest.mark.parametrize("inverted", [65535 - GREY.astype(np.uint16) * 257, 1 - GREY.astype(np.float32) / 255])
def test_white_is_zero_tiff_is_inverted(inverted):
    black_is_zero_tag = struct.pack("<HHIH", ExifTags.Base.PhotometricInterpretation, 3, 1, 1)
    white_is_zero_tag = struct.pack("<HHIH", ExifTags.Base.PhotometricInterpretation, 3, 1, 0)
    content = encode_image(Image.fromarray(inverted), "TIFF").replace(black_is_zero_tag, white_is_zero_tag)
    np.testing.assert_array_equal(decode_scan(content, "a"), GREY)
    np.testing.assert_array_equal(convert_to_pixels(Image.open(io.BytesIO(content))), GREY)


def test_cmyk_image_is_converted_to_greyscale():
    channels = Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY])).split()
    image = Image.merge("CMYK", channels)
    np.testing.assert_array_equal(convert_to_pixels(image), GREY)
    np.testing.assert_array_equal(decode_scan(encode_image(image, "TIFF"), "a"), GREY)


@pytest.mark.parametrize("file_format", ["WEBP", "GIF", "PPM", "TGA", "JPEG2000"])
def test_other_pillow_formats_are_decoded(file_format):
    content = encode_image(Image.fromarray(GREY), file_format, lossless=True)
    np.testing.assert_array_equal(decode_scan(content, "a"), GREY)


def test_eps_is_rejected_without_running_ghostscript():
    with pytest.raises(InputError, match="not a PNG"):
        decode_scan(encode_image(Image.fromarray(GREY), "EPS"), "a")


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def encode_mat(**variables):
    buffer = io.BytesIO()
    scipy.io.savemat(buffer, variables)
    return buffer.getvalue()


def encode_hdf5_mat(**variables):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", userblock_size=512) as file:
        for name, value in variables.items():
            file[name] = value.T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    return b"MATLAB 7.3 MAT-file".ljust(512) + buffer.getvalue()[512:]


@pytest.mark.parametrize(
    "content",
    [
        encode_npy(GREY * 1e-3),
        encode_npy(np.asfortranarray(GREY.astype(">i4"))),
        encode_mat(scan=GREY * 2.0, frequency=0.14, x=np.arange(16), note=["one", "two"]),
        encode_hdf5_mat(scan=GREY * 2.0, x=np.arange(16.0)[None]),
    ],
    ids=["npy", "column-major npy", "mat", "mat 7.3"],
)
def test_array_files_are_decoded(content):
    np.testing.assert_array_equal(decode_scan(content, "a"), GREY)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy(np.array([[{}]])), "allow_pickle=False"),
        (encode_npy(GREY * 1j), "np.abs"),
        (encode_npy(GREY - 300.0), "decibels"),
        (encode_npy(GREY * np.nan), "NaN"),
        (encode_npy(np.stack([GREY] * 5)), r"not \[5, 24, 16\]"),
        (encode_mat(front=GREY, back=GREY), r"several matrices \(front, back\)"),
        (encode_mat(result={"scan": GREY}), "no matrix"),
        (encode_mat(scan=GREY)[:200], "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_array_file_raises_specific_error(content, message):
    with pytest.raises(InputError, match=f"a: .*{message}"):
        decode_scan(content, "a")


def test_is_sidecar_file():
    for name in ["a.XML", "train.txt", "Thumbs.db", "p/.DS_Store"]:
        assert is_sidecar_file(PurePath(name))
    for name in ["back", "back.dcm", "back.jfif", "back.pdf", "back.npy"]:
        assert not is_sidecar_file(PurePath(name))
