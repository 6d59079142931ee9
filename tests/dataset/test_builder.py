"""The TFDS builder, and the `inspect` and `synthesize` commands."""

import hashlib
import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from pycocotools.coco import COCO

from tests.support import run_python, write_files
from tfds_thz import InputError, Thz
from tfds_thz.__main__ import main
from tfds_thz.dataset import public
from tfds_thz.files.sources import compute_digest
from tfds_thz.options import ReadOptions
from tfds_thz.scans.images import encode_png
from tfds_thz.source import AnnotatedSource
from tfds_thz.synthetic import build_annotation_xml, generate_voc_files

STEM = "S_P_F1_CK_F_LA_front_0101000000"
PIXELS = np.arange(56, 256, dtype=np.uint8).reshape(20, 10)


def make_single_scan_files(class_name="CK"):
    return {
        f"JPEGImages/{STEM}.jpg": encode_png(PIXELS),
        f"Annotations/{STEM}.xml": build_annotation_xml([("HUMAN", (0, 1, 10, 20)), (class_name, (2, 4, 10, 20))]),
        "ImageSets/Main/test.txt": STEM,
    }


def load_test_split(source, **builder_kwargs):
    return tfds.data_source("thz", split="test", builder_kwargs={"source": source, **builder_kwargs})


def test_example_has_expected_features(tmp_path):
    (example,) = load_test_split(write_files(tmp_path, make_single_scan_files()))
    np.testing.assert_array_equal(example["image"][..., 0], PIXELS)
    assert (example["id"], example["subject"], example["view"]) == (STEM.encode(), b"F1", b"front")
    assert example["person_xyxy"].tolist() == [0, 1, 10, 20]
    assert example["objects"]["label"] == [4]
    np.testing.assert_array_equal(example["objects"]["box_xyxy"], [[2, 4, 10, 20]])
    np.testing.assert_allclose(example["objects"]["bbox"], [[0.2, 0.2, 1, 1]])


def test_changed_content_or_classes_invalidate_cache(tmp_path):
    def load_labels(**builder_kwargs):
        return load_test_split(tmp_path, **builder_kwargs)[0]["objects"]["label"]

    write_files(tmp_path, make_single_scan_files("CK"))
    assert load_labels() == [4]
    write_files(tmp_path, make_single_scan_files("KK"))
    assert load_labels() == [1]
    assert load_labels(classes=["kk", "a/b"]) == [0]


def test_builder_without_source_uses_only_public_dataset(tmp_path):
    data_dir = tmp_path / "tfds"

    def load_labels():
        return tfds.data_source("thz", split="test", data_dir=data_dir)[0]["objects"]["label"]

    custom_source = write_files(tmp_path / "custom", make_single_scan_files("KK"))
    Thz(source=custom_source, data_dir=data_dir).download_and_prepare()
    with pytest.raises(InputError, match=r"(?s)Download it from .*downloads/manual/THZ_dataset_det_VOC"):
        load_labels()
    download = write_files(data_dir / "downloads/manual/THZ_dataset_det_VOC", make_single_scan_files("CK"))
    assert load_labels() == [4]
    shutil.rmtree(download)
    assert load_labels() == [4]


def test_public_dataset_prepared_as_source_is_found_without_source(tmp_path, monkeypatch):
    data_dir = tmp_path / "tfds"
    unsplit_files = make_single_scan_files("CK")
    del unsplit_files["ImageSets/Main/test.txt"]
    public_source = write_files(tmp_path / "public", unsplit_files)
    catalog = AnnotatedSource(public_source).build_catalog(ReadOptions())
    monkeypatch.setattr(public, "_PUBLIC_DATASET_DIGEST", public.compute_catalog_digest(catalog))
    for name, files in {
        "relabelled": unsplit_files | {f"Annotations/{STEM}.xml": build_annotation_xml([("KK", (2, 4, 10, 20))])},
        "resplit": make_single_scan_files("CK"),
    }.items():
        Thz(source=write_files(tmp_path / name, files), data_dir=data_dir).download_and_prepare()
    with pytest.raises(InputError, match="the public dataset is missing"):
        tfds.data_source("thz", data_dir=data_dir)

    tfds.data_source("thz", data_dir=data_dir, builder_kwargs={"source": public_source})
    shutil.rmtree(public_source)
    ((example,),) = tfds.data_source("thz", data_dir=data_dir).values()
    assert example["objects"]["label"] == [4]


@pytest.mark.parametrize("subdirectory", ["THZ_dataset_det_VOC", "."])
def test_manual_dir_from_download_config(tmp_path, subdirectory):
    write_files(tmp_path / "manual" / subdirectory, make_single_scan_files())
    builder = tfds.builder_cls("thz")(data_dir=tmp_path / "tfds", config=None)  # as `tfds build` constructs it
    assert not builder.is_prepared()
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(manual_dir=tmp_path / "manual"))
    assert len(builder.as_data_source("test")) == 1

    builder_without_source = Thz(data_dir=tmp_path / "tfds")
    overwrite_config = tfds.download.DownloadConfig(download_mode=tfds.GenerateMode.FORCE_REDOWNLOAD)
    with pytest.raises(InputError, match="missing"):
        builder_without_source.download_and_prepare(download_config=overwrite_config)
    assert len(builder_without_source.as_data_source("test")) == 1


def test_each_intensity_rule_is_prepared_separately(tmp_path):
    write_files(tmp_path, make_single_scan_files() | {f"JPEGImages/{STEM}.jpg": encode_png(PIXELS // 5)})
    for rule, expected_peak in [(1, 51), (2, 255)]:
        (example,) = load_test_split(tmp_path, intensity_rule=rule)
        assert example["image"].max() == expected_peak


def test_legacy_rules_reuse_dataset_prepared_by_earlier_release(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format_2.zip", tmp_path)
    source = write_files(tmp_path / "voc", make_single_scan_files())
    hashes = sorted(f"{path.name} {hashlib.sha256(path.read_bytes()).hexdigest()}" for path in source.rglob("*.*"))
    (prepared_directory,) = tmp_path.glob("tfds/thz/public_*")
    prepared_directory.rename(prepared_directory.with_name(f"folder_4fdf2c69_{compute_digest(*hashes)}"))
    legacy_builder = Thz(source=source, data_dir=tmp_path / "tfds", intensity_rule=1, split_rule=1)
    assert legacy_builder.is_prepared()
    assert legacy_builder.get_metadata().items() >= {"intensity_rule": 1, "split_rule": 1}.items()
    assert not Thz(source=source, data_dir=tmp_path / "tfds").is_prepared()


def test_dataset_with_misread_scans_of_earlier_release_is_not_reused(tmp_path, monkeypatch):
    files = make_single_scan_files()
    files[f"JPEGImages/{STEM}.tif"] = files.pop(f"JPEGImages/{STEM}.jpg")
    options = {"source": write_files(tmp_path / "voc", files), "data_dir": tmp_path / "tfds"}
    with monkeypatch.context() as patch:
        patch.setattr("tfds_thz.dataset.builder.READER_VERSION", 2)  # of release 0.5.0
        builder = Thz(**options)
        builder.download_and_prepare()
    assert not Thz(**options).is_prepared()
    prepared_directory = Path(builder.data_dir).parent
    prepared_directory.rename(prepared_directory.with_name(f"folder_4fdf2c69_{builder.source.compute_legacy_digest()}"))
    assert not Thz(**options, intensity_rule=1, split_rule=1).is_prepared()


def test_cache_key_is_stable(tmp_path):
    """A different key makes every user prepare their datasets again, so it changes only with `READER_VERSION`."""
    files = {"a.png": b"only the bytes matter", "a.xml": "<annotation/>", "people.csv": "scan,person,carries\na,Bo,no"}
    assert Thz(source=write_files(tmp_path, files)).builder_config.name == "folder_4fdf2c69_e0683a3dbcac990d"


def test_moving_scan_to_another_directory_changes_cache_key(tmp_path):
    write_files(tmp_path, {f"{name}.png": encode_png(PIXELS) for name in ("train/a", "train/b", "test/c")})
    original_data_dir = Thz(source=tmp_path).data_dir
    (tmp_path / "train/b.png").rename(tmp_path / "test/b.png")
    assert Thz(source=tmp_path).data_dir != original_data_dir


def test_builder_is_picklable(voc):
    builder = Thz(source=voc, classes=["GA", "KK", "SS", "CP"])
    assert pickle.loads(pickle.dumps(builder)).data_dir == builder.data_dir


def test_preparation_imports_neither_jax_nor_tensorflow_and_keeps_stdout_clean(tmp_path):
    result = run_python(
        "-c",
        "import sys, tfds_thz, tensorflow_datasets as tfds\n"
        "builder_kwargs = {'source': sys.argv[1]}\n"
        "scans = tfds.data_source('thz', split='test', data_dir=sys.argv[2], builder_kwargs=builder_kwargs)\n"
        "print(scans[0]['image'].shape, [name for name in ('jax', 'tensorflow', 'thz_jax') if name in sys.modules])",
        write_files(tmp_path / "voc", make_single_scan_files()),
        tmp_path / "tfds",
    )
    assert result.stdout == "(20, 10, 1) []\n", result.stderr
    assert "Preparing the dataset in" in result.stderr


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_data_source_works_in_worker_process_after_read(tmp_path, start_method):
    """Mimics PyTorch's `DataLoader`. A forked worker would inherit ArrayRecord's thread pool without its threads."""
    data_source = load_test_split(write_files(tmp_path, make_single_scan_files()))
    expected = data_source[0]
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
        batch = executor.submit(data_source.__getitems__, [0, 0]).result()
    np.testing.assert_array_equal([example["image"] for example in batch], [expected["image"]] * 2)


@pytest.mark.parametrize("first_import", ["tfds_thz.source", "tensorflow_datasets"])
def test_either_import_order_registers_dataset(first_import):
    result = run_python(
        "-c",
        f"import sys, {first_import}\nprint('tensorflow_datasets' in sys.modules)\n"
        "import tfds_thz, tensorflow_datasets as tfds\nprint(tfds.builder_cls('thz') is tfds_thz.Thz)",
    )
    assert result.stdout.split() == [str(first_import == "tensorflow_datasets"), "True"], result.stderr


def test_inspect_prints_summary_and_writes_coco_ground_truth(tmp_path, capsys):
    duplicate_files = {
        "JPEGImages/copy.png": encode_png(PIXELS),
        "Annotations/copy.xml": build_annotation_xml([]),
        "ImageSets/Main/train.txt": "copy",
    }
    source = write_files(tmp_path / "voc", make_single_scan_files() | duplicate_files)
    ground_truth_path = tmp_path / "ground_truth.json"
    main(["inspect", str(source), f"--coco={ground_truth_path}"])

    stdout = capsys.readouterr().out
    assert stdout.splitlines()[2].split() == ["test", *"111", *"00001000000"]
    assert f"{STEM} (test) = copy (train)" in stdout
    assert "not the papers' split" in stdout
    ground_truth = COCO(str(ground_truth_path))
    assert ground_truth.anns[1]["bbox"] == [2, 4, 8, 16]
    assert ground_truth.anns[1]["category_id"] == 5
    assert ground_truth.imgs[STEM]["split"] == "test"
    assert len(json.loads(ground_truth_path.read_text())["categories"]) == 11


def test_synthesize_is_seeded_and_requires_empty_directory(tmp_path):
    generate_uncached = generate_voc_files.__wrapped__
    assert generate_uncached(3, 1) == generate_uncached(3, 1) != generate_voc_files(3, 2)
    main(["synthesize", str(tmp_path), "--sessions=3"])
    assert [Image.open(path).size for path in tmp_path.glob("JPEGImages/*")] == [(96, 192)] * 6
    with pytest.raises(InputError, match="not empty"):
        main(["synthesize", str(tmp_path)])


def test_output_paths_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    source = write_files(tmp_path / "voc", make_single_scan_files())
    main(["inspect", str(source), "--coco=~/truth.json"])
    main(["convert", str(source), "--format=yolo", "--out=~/yolo"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["truth.json", "voc", "yolo"]


def test_shards_contain_every_scan_in_order(voc, tmp_path, monkeypatch):
    monkeypatch.setattr("tfds_thz.dataset.builder.SCANS_PER_SHARD", 16)
    # TFDS's shuffler needs TensorFlow above this size, so the test fails if the builder uses it.
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 1000)
    builder = tfds.builder("thz", source=voc, classes=("GA", "KK", "SS", "CP"), data_dir=tmp_path)
    builder.download_and_prepare()
    assert builder.info.splits["train"].shard_lengths == [16, 16, 4]
    image_ids = [example["id"].decode() for example in builder.as_data_source(split="train")]
    assert image_ids == sorted(set(image_ids))
    assert len(image_ids) == 36
