"""Discovery and validation of the files of an annotated source."""

import shutil
import zipfile

import numpy as np
import pytest

from tests.dataset.test_images import encode_mat, encode_npy
from tests.dataset.test_scientific_formats import encode_hdf5, encode_matlab_object
from tests.support import write_files
from tfds_thz import InputError
from tfds_thz.annotations.formats import voc
from tfds_thz.files import sources
from tfds_thz.options import ReadOptions
from tfds_thz.scans.images import encode_png
from tfds_thz.source import AnnotatedSource
from tfds_thz.synthetic import build_annotation_xml, generate_voc_files

ANNOTATION_XML = build_annotation_xml([("GA", (1, 2, 5, 9))])


def make_png(seed):
    return encode_png(np.random.default_rng(seed).integers(0, 256, (12, 8), dtype=np.uint8))


def make_voc_files(*stems):
    image_files = {f"JPEGImages/{stem}.jpg": make_png(seed) for seed, stem in enumerate(stems)}
    return image_files | {f"Annotations/{stem}.xml": ANNOTATION_XML for stem in stems}


def build_catalog(source, files=None, **options):
    """Adds `files` to the directory `source`, and reads it with `ReadOptions(**options)`."""
    return AnnotatedSource(write_files(source, files or {})).build_catalog(ReadOptions(**options))


def test_any_suffix_and_unicode_paths_are_read_and_system_files_and_masks_ignored(tmp_path, monkeypatch):
    suffixes = [".JPG", ".jpeg", ".png", ".bmp", ".tif"]
    files = {f"JPEGImages/ü {index}.v2{suffix}": make_png(index) for index, suffix in enumerate(suffixes)}
    files |= {f"Annotations/ü {index}.v2.XML": ANNOTATION_XML for index in range(5)}
    ignored_paths = [
        ".DS_Store",
        "JPEGImages/._a.jpg",
        "JPEGImages/Thumbs.db",
        "__MACOSX/JPEGImages/b.jpg",
        "Segmentation/c.png",
    ]
    write_files(tmp_path / "my scans é", files | dict.fromkeys(ignored_paths, b"x"))
    monkeypatch.chdir(tmp_path)
    records = AnnotatedSource("my scans é").build_catalog(ReadOptions()).records
    assert [(record.id, record.size_hw, record.boxes_xyxy.tolist()) for record in records] == [
        (f"ü {index}.v2", (12, 8), [[1, 2, 5, 9]]) for index in range(5)
    ]


def test_images_and_annotations_in_same_directory(tmp_path):
    catalog = build_catalog(tmp_path, {"a.png": make_png(0), "a.xml": ANNOTATION_XML})
    assert catalog.records[0].labels.tolist() == [0]


def test_split_lists_accept_paths_suffixes_and_comments(tmp_path):
    split_lists = {
        "ImageSets/Main/train.txt": "\ufeff# edited, see notes/e\r\na\r\n\r\n b.jpg  # again\r\na\r\n",
        "ImageSets/Main/val.txt": "C:\\data\\JPEGImages\\c.1.JPG\n",
        "ImageSets/Main/Test.txt": "./Annotations/d.xml",
        "ImageSets/Main/trainval.txt": "a\nb\nc.1",
        "ImageSets/Segmentation/val.txt": "a",
    }
    catalog = build_catalog(tmp_path, make_voc_files("a", "b", "c.1", "d", "e") | split_lists)
    assert catalog.split_by_id == {"a": "train", "b": "train", "c.1": "val", "d": "test"}
    assert catalog.split_kind == "lists"
    assert [record.id for record in catalog.get_split_records(None)] == ["e"]


def test_all_errors_are_reported_together(tmp_path):
    files = make_voc_files("a", "b", "c") | {
        "JPEGImages/a.png": make_png(9),
        "JPEGImages/b.jpg": b"corrupt",
        "Annotations/b.xml": build_annotation_xml([("sword", (1, 2, 5, 9))]),
        "Annotations/c.xml": build_annotation_xml([("GA", (1, 2, 5, 9)), ("GA", (11, 2, 15, 9))]),
        "JPEGImages/unannotated.jpg": make_png(8),
        "Annotations/orphan.xml": ANNOTATION_XML,
        "ImageSets/Main/train.txt": "c\nmissing",
        "ImageSets/Main/val.txt": "c",
    }
    with pytest.raises(InputError) as exception_info:
        build_catalog(tmp_path, files)
    expected_fragments = [
        "a.jpg and JPEGImages/a.png",
        "b.jpg: not a PNG",
        "'sword'",
        "object 2",
        "unannotated.jpg: has no annotation",
        "orphan.xml: has no image",
        "'missing'",
        "c is listed in both train and val",
    ]
    for fragment in expected_fragments:
        assert fragment in str(exception_info.value)


def test_unannotated_images_can_be_declared_clean(tmp_path):
    files = make_voc_files("a") | {"JPEGImages/b.jpg": make_png(5)}
    catalog = build_catalog(tmp_path, files, unannotated_is_clean=True)
    assert [len(record.labels) for record in catalog.records] == [1, 0]


def test_generated_split_keeps_views_and_duplicates_together(tmp_path):
    files = {path: content for path, content in generate_voc_files(30).items() if "ImageSets" not in path}
    original_path = next(path for path in files if path.endswith(".png"))
    original_id = original_path.removeprefix("JPEGImages/").removesuffix(".png")
    files |= {"JPEGImages/copy.png": files[original_path], "Annotations/copy.xml": ANNOTATION_XML}
    catalog = build_catalog(tmp_path, files)
    split_by_id = catalog.split_by_id
    assert catalog.split_kind == "generated"
    assert set(split_by_id.values()) == {"train", "val", "test"}
    assert all(split == split_by_id[image_id.replace("front", "back")] for image_id, split in split_by_id.items())
    assert split_by_id["copy"] == split_by_id[original_id]
    assert build_catalog(tmp_path, make_voc_files("new")).split_by_id.items() >= split_by_id.items()


def test_zip_is_equivalent_to_directory_and_is_not_extracted(tmp_path):
    directory_source = AnnotatedSource(write_files(tmp_path / "in" / "data", make_voc_files("a", "b")))
    zip_path = shutil.make_archive(tmp_path / "in" / "download", "zip", tmp_path / "in", "data")
    with zipfile.ZipFile(zip_path, "a") as archive:
        archive.writestr("../escaped.txt", "x")
    paths_before = set(tmp_path.rglob("*"))

    zip_source = AnnotatedSource(zip_path)
    assert zip_source.compute_content_digest() == directory_source.compute_content_digest()
    zip_records = zip_source.build_catalog(ReadOptions()).records
    directory_records = directory_source.build_catalog(ReadOptions()).records
    assert [record.fingerprint for record in zip_records] == [record.fingerprint for record in directory_records]
    assert set(tmp_path.rglob("*")) == paths_before


def test_size_limits_are_enforced(tmp_path, monkeypatch):
    zip_path = shutil.make_archive(tmp_path / "download", "zip", write_files(tmp_path / "data", make_voc_files("a")))
    monkeypatch.setattr(voc, "MAX_ANNOTATION_BYTES", 10)
    with pytest.raises(InputError, match=r"a\.xml: .* over the limit of 10"):
        AnnotatedSource(zip_path).build_catalog(ReadOptions())
    monkeypatch.setattr(sources, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(InputError, match=r"unpacks to .* over the limit"):
        AnnotatedSource(zip_path)


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), ("a.zip", "neither"), (".", "no image")])
def test_invalid_source_raises(tmp_path, name, message):
    (tmp_path / "a.zip").write_text("not a zip")
    with pytest.raises(InputError, match=message):
        AnnotatedSource(tmp_path / name)


AUXILIARY_FILES = {
    "gTruth.mat": encode_mat() + encode_matlab_object("gTruth"),
    "calibration.mat": encode_mat(gain=np.eye(3), offset=np.eye(3)),
    "frequencies.npy": encode_npy(np.arange(9.0)),
    "weights.h5": encode_hdf5({"dense/kernel": np.eye(3)}),
}


@pytest.mark.parametrize("unannotated_is_clean", [False, True])
@pytest.mark.parametrize("name", AUXILIARY_FILES)
def test_array_file_that_is_not_a_scan_is_ignored_with_a_note(tmp_path, name, unannotated_is_clean):
    files = {"a.png": make_png(0), "a.xml": ANNOTATION_XML, name: AUXILIARY_FILES[name]}
    catalog = build_catalog(tmp_path, files, unannotated_is_clean=unannotated_is_clean)
    assert [(record.id, len(record.labels)) for record in catalog.records] == [("a", 1)]
    assert catalog.notes == [f"the array file {name} is not a scan, and is ignored"]


def test_hdf5_scans_are_read_next_to_auxiliary_files(tmp_path):
    files = {f"{stem}.h5": encode_hdf5({"scan": np.full((12, 8), value)}) for value, stem in enumerate("ab")}
    files |= {"a.xml": ANNOTATION_XML, "gTruth.mat": AUXILIARY_FILES["gTruth.mat"]}
    catalog = build_catalog(tmp_path, files, unannotated_is_clean=True)
    assert [(record.id, len(record.labels)) for record in catalog.records] == [("a", 1), ("b", 0)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.mat": AUXILIARY_FILES["calibration.mat"], "b.xml": ANNOTATION_XML}, r"b\.mat: .*several matrices"),
        ({"b.npy": encode_npy(np.eye(9))[:20]}, r"b\.npy: cannot be read"),
        ({"b.npy": encode_npy(np.eye(9))}, r"b\.npy: has no annotation"),
    ],
    ids=["annotated", "corrupt", "valid scan"],
)
def test_array_file_that_may_be_a_scan_is_never_ignored(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        build_catalog(tmp_path, {"a.png": make_png(0), "a.xml": ANNOTATION_XML, **files})
