import io

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

from tests.dataset.test_images import encode_image
from tests.quality.scan_variants import make_scans
from tests.support import write_files
from tfds_thz import InputError
from tfds_thz.scans import images
from tfds_thz.source import AnnotatedSource
from thz_jax.inference import image_loading
from thz_jax.inference.image_loading import read_scan

(SCAN,) = make_scans(1, seed=0)
GREY_IMAGE = Image.fromarray(SCAN)
NAN_COLUMN_IMAGE = Image.fromarray(np.where(np.arange(96) == 7, np.nan, SCAN).astype(np.float32))


def make_in_memory_inputs(content):
    """Returns an encoded image as bytes, as a file object and as a Pillow image."""
    return [content, io.BytesIO(content), Image.open(io.BytesIO(content))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (encode_image(GREY_IMAGE, file_format, save_all=True, append_images=[GREY_IMAGE.rotate(9)]), "pages")
            for file_format in ("TIFF", "GIF", "PNG")
        ),
        (encode_image(GREY_IMAGE)[:-4000], "truncated"),
        (encode_image(GREY_IMAGE, "EPS"), "not a PNG"),
        (encode_image(NAN_COLUMN_IMAGE, "TIFF"), "columns 7 to 7"),
        (encode_image(GREY_IMAGE.resize((200, 200))), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_is_rejected_for_every_input_type(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 30_000)
    path = tmp_path / "scan"
    path.write_bytes(content)
    for scan in (path, *make_in_memory_inputs(content)):
        with pytest.raises(InputError, match=message):
            read_scan(scan, 2)


def test_invalid_in_memory_inputs_are_rejected(monkeypatch):
    monkeypatch.setattr(image_loading, "MAX_IMAGE_BYTES", 100)
    closed_file = io.BytesIO()
    closed_file.close()
    closed_image = Image.open(io.BytesIO(encode_image(GREY_IMAGE)))
    closed_image.close()
    for scan, message in [
        (closed_file, "closed"),
        (closed_image, "cannot be read"),
        (io.StringIO("a"), "text mode"),
        (bytes(101), "limit"),
        (io.BytesIO(bytes(101)), "limit"),
        (np.ma.masked_greater(SCAN, 200), "masked"),
        ([[1, 2], [3]], "not a numeric array"),
    ]:
        with pytest.raises(InputError, match=message):
            read_scan(scan, 2)


@pytest.mark.parametrize(("colormap", "expected_in_colour"), [("gray", False), ("hot", True), ("bone", True)])
def test_colour_is_distinguished_from_compression_artifacts(colormap, expected_in_colour, tmp_path):
    rgba = colormaps[colormap](SCAN, bytes=True)
    image = Image.fromarray(rgba[..., :3])
    png = encode_image(image)
    encoded_images = [png, encode_image(image.quantize(64), "GIF")]
    encoded_images += [encode_image(image, file_format, quality=30) for file_format in ("JPEG", "WEBP")]
    scans = [rgba, rgba / 255, rgba.astype(np.uint16) * 16, image.convert("CMYK")]
    scans += [scan for content in encoded_images for scan in make_in_memory_inputs(content)]
    assert {read_scan(scan, 2).in_colour for scan in scans} == {expected_in_colour}

    directory = write_files(tmp_path / "source", {"a.png": png, "b.png": encode_image(GREY_IMAGE), "c.png": b"corrupt"})
    assert AnnotatedSource(directory).has_colour_scans() == expected_in_colour
