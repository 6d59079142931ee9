"""Reading the exports of annotation tools, and converting between formats."""

import io
import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image, ImageOps
from pycocotools.coco import COCO

from tests.dataset.test_source import build_catalog
from tests.support import make_record, write_files
from tfds_thz import CLASSES, InputError
from tfds_thz.__main__ import main
from tfds_thz.annotations.formats import FORMATS, serialize_annotations
from tfds_thz.annotations.formats.voc import build_object_element, serialize_xml
from tfds_thz.scans.images import encode_png
from tfds_thz.synthetic import build_annotation_xml

BOX_XYXY = [10, 20, 30, 32]
YOLO_LINE = "1 0.416667 0.270833 0.416667 0.125000\n"
VOC_XML = build_annotation_xml([("knife", BOX_XYXY)])
YAML_NAMES = "names:\n  0: gun\n  1: knife\n"
SPLIT_BY_ID = {"a": "train", "b": "val", "c": "test"}
SPLIT_ALIAS_BY_ID = {"a": "train", "b": "valid", "c": "test"}


def make_png(seed_text):
    return encode_png(np.random.default_rng(list(seed_text.encode())).integers(0, 256, (96, 48), dtype=np.uint8))


def make_files(path_template, content=make_png):
    """Returns a file for each of the scans a, b and c.

    Args:
      path_template: may contain {stem}, {split}, and {alias}, which spells val as "valid".
      content: the content of every file, or a function of the stem that returns it.
    """
    files = {}
    for stem, split in SPLIT_BY_ID.items():
        path = path_template.format(stem=stem, split=split, alias=SPLIT_ALIAS_BY_ID[stem])
        files[path] = content(stem) if callable(content) else content
    return files


def make_coco_json(*file_names, categories=((3, "knife"), (1, "gun")), size_wh=(48, 96), **annotation_fields):
    """Returns a COCO file with one annotation of the first category for each image."""
    width, height = size_wh
    annotation = {"category_id": categories[0][0], "bbox": [10, 20, 20, 12], **annotation_fields}
    document = {
        "images": [
            {"id": index, "file_name": file_name, "width": width, "height": height}
            for index, file_name in enumerate(file_names)
        ],
        "categories": [dict(zip(("id", "name", "supercategory"), row, strict=False)) for row in categories],
        "annotations": [{"id": index, "image_id": index, **annotation} for index in range(len(file_names))],
    }
    return json.dumps(document)


def make_voc_xml_with_size(width, height, box_xyxy):
    opening = f"<annotation><size><width>{width}</width><height>{height}</height></size>"
    return serialize_xml([build_object_element("CK", box_xyxy)]).replace(b"<annotation>", opening.encode())


ROBOFLOW_CATEGORIES = ((2, "knife", "items"), (1, "gun", "items"), (0, "items", "none"))
EXPORTS_WITH_SPLITS = {
    "CVAT VOC": make_files("JPEGImages/{stem}.png")
    | make_files("Annotations/{stem}.xml", VOC_XML)
    | make_files("ImageSets/Main/{split}.txt", str)
    | make_files("ImageSets/Main/knife_{split}.txt", "a  1")
    | make_files("SegmentationClass/{stem}.png")
    | {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ngun:1,2,3::\nknife:4,5,6::\n"},
    "CVAT COCO": make_files("images/{split}/{stem}.png")
    | make_files(
        "annotations/instances_{split}.json",
        lambda stem: make_coco_json(f"{stem}.png", attributes={"occluded": False, "rotation": 0}),
    ),
    "CVAT YOLO 1.1": make_files("obj_{alias}_data/{stem}.png")
    | make_files("obj_{alias}_data/{stem}.txt", YOLO_LINE)
    | make_files("{alias}.txt", lambda stem: f"data/obj_{SPLIT_ALIAS_BY_ID[stem]}_data/{stem}.png")
    | {"obj.names": "gun\nknife\n", "obj.data": "classes = 2"},
    "CVAT Ultralytics": make_files("images/{split}/{stem}.png")
    | make_files("labels/{split}/{stem}.txt", YOLO_LINE.replace("\n", " 7\r\n"))
    | make_files("{split}.txt", lambda stem: f"data/images/{SPLIT_BY_ID[stem]}/{stem}.png")
    | {"data.yaml": "path: .\ntrain: train.txt\nval: val.txt\ntest: test.txt\n" + YAML_NAMES},
    "Roboflow COCO": make_files("{alias}/{stem}.png")
    | make_files(
        "{alias}/_annotations.coco.json", lambda stem: make_coco_json(f"{stem}.png", categories=ROBOFLOW_CATEGORIES)
    )
    | {"README.roboflow.txt": "3 images"},
    "Roboflow YOLO polygons": make_files("{alias}/images/{stem}.png")
    | make_files("{alias}/labels/{stem}.txt", "1 0.208333 0.25 0.625 0.208333 0.5 0.333333")
    | {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['gun', 'knife']"},
    "Roboflow Darknet": make_files("{alias}/{stem}.png")
    | make_files("{alias}/{stem}.txt", YOLO_LINE)
    | make_files("{alias}/_darknet.labels", "gun\nknife"),
    "Ultralytics, custom directories": make_files("images/day_{stem}/{stem}.png")
    | make_files("labels/day_{stem}/{stem}.txt", YOLO_LINE)
    | {"my.yml": "train: [/home/me/data/images/day_a]\nval: images/day_b\ntest: ./images/day_c/\n" + YAML_NAMES},
    "COCO 2017": make_files("{split}2017/{stem}.png")
    | make_files("annotations/instances_{split}2017.json", lambda stem: make_coco_json(f"{stem}.png"))
    | make_files("annotations/captions_{split}2017.json", '{"images": [], "annotations": []}'),
    "COCO, combined and per-split files": make_files("{stem}.png")
    | make_files(
        "{split}.json", lambda stem: make_coco_json(f"{stem}.png", bbox=[], segmentation=[[10, 20, 30, 25, 15, 32]])
    )
    | {"all.json": make_coco_json("a.png", "b.png", "c.png")},
}
EXPORTS_WITHOUT_SPLITS = {
    "Label Studio COCO": make_files("images/{stem}.png")
    | {
        "result.json": make_coco_json(
            "images\\a.png", "../../media/upload/1/b.png", "/data/upload/%63.png", size_wh=(None, None)
        )
    },
    "Label Studio YOLO": make_files("images/{stem}.png")
    | make_files("labels/{stem}.txt", YOLO_LINE)
    | {"classes.txt": "\ufeffgun\r\nknife\r\n", "notes.json": '{"categories": []}'},
    "CVAT masks": make_files("images/default/{stem}.png")
    | {
        "annotations/instances_default.json": make_coco_json(
            *make_files("{stem}.png"),
            bbox=None,
            iscrowd=1,
            attributes={"occluded": False},
            segmentation={"size": [96, 48], "counts": [980, *[12, 84] * 19, 12, 96 * 48 - 980 - 96 * 19 - 12]},
        )
    },
}


@pytest.mark.parametrize("tool", [*EXPORTS_WITH_SPLITS, *EXPORTS_WITHOUT_SPLITS])
def test_every_tool_export_gives_same_dataset(tmp_path, tool):
    catalog = build_catalog(tmp_path / "data", (EXPORTS_WITH_SPLITS | EXPORTS_WITHOUT_SPLITS)[tool])
    assert catalog.classes == ("gun", "knife")
    assert catalog.notes == []
    expected_objects = [(1, tuple(BOX_XYXY), False)]
    assert [(record.id, record.objects) for record in catalog.records] == [
        (image_id, expected_objects) for image_id in SPLIT_BY_ID
    ]
    if tool in EXPORTS_WITH_SPLITS:
        assert catalog.split_by_id == SPLIT_BY_ID
    else:
        assert catalog.split_kind == "generated"
    assert build_catalog(tmp_path / "data", classes=["Knife"]).records[0].labels.tolist() == [0]


@pytest.mark.parametrize(
    "files",
    [
        make_files("{split}/x.png") | make_files("{split}/x.xml", VOC_XML),
        make_files("images/{split}/x.png") | make_files("labels/{split}/x.txt", YOLO_LINE),
        make_files("images/{split}/x.png") | make_files("annotations/instances_{split}.json", make_coco_json("x.png")),
        make_files("top/{split}/x.png") | make_files("top/{split}/labels.json", make_coco_json("x.png")),
    ],
)
def test_same_stem_in_several_directories_gets_distinct_ids(tmp_path, files):
    catalog = build_catalog(tmp_path, files, classes=["gun", "knife"])
    assert catalog.split_by_id == {f"{split}/x": split for split in SPLIT_BY_ID.values()}
    assert all(record.boxes_xyxy.tolist() == [BOX_XYXY] for record in catalog.records)


def test_split_is_inferred_from_file_name_prefixes(tmp_path):
    catalog = build_catalog(tmp_path, make_files("{alias}_01.png"), unannotated_is_clean=True)
    assert catalog.split_by_id == {"train_01": "train", "valid_01": "val", "test_01": "test"}


def test_public_classes_keep_their_label_order(tmp_path):
    files = {"a.png": make_png("a"), "a.json": make_coco_json("a.png", categories=((1, "ck"), (2, "unused")))}
    catalog = build_catalog(tmp_path, files)
    assert catalog.classes == CLASSES
    assert catalog.records[0].labels.tolist() == [4]


def test_ultralytics_image_without_file_is_clean_unless_its_directory_is_unannotated(tmp_path):
    files = make_files("images/{stem}.png") | {"labels/a.txt": YOLO_LINE, "data.yaml": YAML_NAMES}
    catalog = build_catalog(tmp_path, files)
    assert [len(record.labels) for record in catalog.records] == [1, 0, 0]
    assert "2 scans without an annotation file" in catalog.notes[0]
    with pytest.raises(InputError, match=r"later/d\.png: has no annotation"):
        build_catalog(tmp_path, {"later/d.png": make_png("d")})


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": '{"shapes": [{"label": "knife"}]}'},
        {"export.json": '[{"image": "\\/data\\/upload\\/a.png"}]'},
        {"_annotations.csv": "filename,class,xmin\na.png,knife,10"},
        {"a.txt": "knife 10 20 30 32"},
        {"A.png.yaml": "boxes: []"},
        {"Annotations/b.xml": build_annotation_xml([]), "b.png": make_png("b"), "more/a.xml": VOC_XML},
        {"b.xml": build_annotation_xml([]), "b.png": make_png("b"), "a.txt": YOLO_LINE},
        {"truncated.json": make_coco_json("a.png")[:70]},
    ],
)
def test_image_referenced_by_unused_file_is_never_clean(tmp_path, files):
    for unannotated_is_clean in (False, True):
        with pytest.raises(InputError, match=r"appears to annotate a\.png") as exception_info:
            build_catalog(tmp_path, {"a.png": make_png("a")} | files, unannotated_is_clean=unannotated_is_clean)
        assert "unannotated_is_clean" not in str(exception_info.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": YOLO_LINE}, r"(?s)class index 1: 1 object.*classes\.txt"),
        ({"a.txt": YOLO_LINE, "classes.txt": "gun"}, "line 1 has the class index 1, but"),
        ({"a.txt": YOLO_LINE + "0 .5 .5 .1"}, "line 2 must be a class index and a box"),
        ({"a.txt": "0 20 26 20 12"}, "must give fractions"),
        ({"a.txt": YOLO_LINE, "data.yaml": "names: [a"}, "not well-formed YAML"),
        ({"a.txt": YOLO_LINE, "orphan.txt": YOLO_LINE}, r"orphan\.txt: has no image"),
        ({"x.json": make_coco_json("a.png", "missing.png")}, r"x\.json: has no image missing\.png"),
        ({"x.json": make_coco_json("a.png", image_id=9)}, "image_id 9, which is not in `images`"),
        ({"x.json": make_coco_json("a.png", categories=((1, " "), (2, "gun")))}, "has no class name"),
        ({"x.json": make_coco_json("a.png", category_id=9)}, "category_id 9"),
        ({"x.json": make_coco_json("a.png", bbox=[1, 2, 3])}, r"annotations\.0\.bbox"),
        ({"x.json": make_coco_json("a.png", bbox=None)}, "needs a bbox or a polygon"),
        ({"x.json": make_coco_json("a.png")[:-9]}, "not well-formed JSON"),
        ({"x.json": make_coco_json("a.png"), "y.json": make_coco_json("a.png", category_id=1)}, "annotated twice"),
        ({"train.json": make_coco_json("a.png"), "val.json": make_coco_json("a.png")}, "annotated twice"),
        ({"x.json": make_coco_json("a.png", size_wh=(96, 192))}, "annotated at 96 × 192, but the image is 48 × 96"),
        (
            {"1/b.png": make_png("b"), "2/b.png": make_png("c"), "x.json": make_coco_json("a.png", "b.png")},
            "may be 1/b.png or 2/b.png",
        ),
    ],
)
def test_invalid_annotations_raise_specific_error(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        build_catalog(tmp_path, {"a.png": make_png("a")} | files)


def test_few_orphaned_annotations_get_note_and_many_raise(tmp_path):
    files = make_files("images/{stem}.png") | make_files("labels/{stem}.txt", YOLO_LINE)
    files |= {"data.yaml": YAML_NAMES, "labels/orphan.txt": YOLO_LINE, "images/empty.png": make_png("empty")}
    catalog = build_catalog(tmp_path, files)
    assert [len(record.labels) for record in catalog.records] == [1, 1, 1, 0]
    assert "labels/orphan.txt: has no image, so its annotations are ignored" in catalog.notes

    # The orphan's name differs from this image's only in case.
    with pytest.raises(InputError, match=r"Orphan\.png, but was not read"):
        build_catalog(tmp_path, {"images/Orphan.png": make_png("orphan")})
    (tmp_path / "images/Orphan.png").unlink()
    with pytest.raises(InputError, match=r"(?s)another\.txt: has no image.*orphan\.txt: has no image"):
        build_catalog(tmp_path, {"labels/another.txt": YOLO_LINE})


@pytest.mark.parametrize(
    ("box_xyxy", "expected_xyxy"),
    [
        ((-1, 5, 0, 9), [0, 5, 1, 9]),
        ((-1, 5, -1, 9), [0, 5, 1, 9]),
        ((5, -1, 9, 0), [5, 0, 9, 1]),
        ((48, 5, 49, 9), [47, 5, 48, 9]),
    ],
)
def test_box_on_image_border_is_one_pixel_thick(tmp_path, box_xyxy, expected_xyxy):
    catalog = build_catalog(tmp_path, {"a.png": make_png("a"), "a.xml": build_annotation_xml([("CK", box_xyxy)])})
    assert catalog.records[0].boxes_xyxy.tolist() == [expected_xyxy]


CVAT_XML = "".join(
    f'<image name="{stem}.png"><box label="knife" xtl="4" ytl="6" xbr="9" ybr="9"/></image>' for stem in "abc"
)


@pytest.mark.parametrize("unannotated_is_clean", [False, True])
@pytest.mark.parametrize(
    ("files", "format_name"),
    [
        ({"annotations.xml": f"<annotations>{CVAT_XML}</annotations>"}, "CVAT's native XML"),
        (make_files("images/{stem}.json", '{"shapes": [{"shape_type": "rectangle"}]}'), "LabelMe"),
        ({"x.json": json.dumps([{"image": f"{stem}.png", "from_name": "label"} for stem in "abc"])}, "Label Studio"),
    ],
)
def test_unsupported_format_is_reported_in_one_line(tmp_path, files, format_name, unannotated_is_clean):
    with pytest.raises(InputError) as exception_info:
        build_catalog(tmp_path, make_files("images/{stem}.png") | files, unannotated_is_clean=unannotated_is_clean)
    _, line = str(exception_info.value).splitlines()
    assert format_name in line
    assert "images/a.png and 2 more" in line
    assert "Pascal VOC, COCO and YOLO" in line


NESTED_YAML_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(12)
)


@pytest.mark.parametrize(
    ("yaml_text", "message"),
    [
        (f"{NESTED_YAML_ALIASES}train: *a12\n{YAML_NAMES}", "its aliases expand to over"),
        (f"x: &x {'x' * 9000}\nnames: [{'*x, ' * 900}]", "its aliases expand to over"),
        ("names: &a [*a]", "not well-formed YAML"),
        ("names:\n" + "- " * 5000 + "x", "nested too deeply"),
        ("names: " + "[" * 600, "nested too deeply"),
    ],
    ids=["nested aliases", "repeated alias", "recursive alias", "deep block sequence", "deep flow sequence"],
)
def test_yaml_with_excessive_expansion_or_nesting_is_rejected(tmp_path, yaml_text, message):
    with pytest.raises(InputError, match=f"data.yaml: .*{message}"):
        build_catalog(tmp_path, {"a.png": make_png("a"), "a.txt": YOLO_LINE, "data.yaml": yaml_text})


def test_ordinary_yaml_aliases_are_accepted(tmp_path):
    yaml_text = f"train: &directory [one]\nval: *directory\n{YAML_NAMES}"
    files = {"one/a.png": make_png("a"), "one/a.txt": YOLO_LINE, "data.yaml": yaml_text}
    assert build_catalog(tmp_path, files).split_by_id == {"a": "train"}


def test_each_unknown_class_is_reported_in_one_line(tmp_path):
    xml = build_annotation_xml([("knife", BOX_XYXY), ("Knife", BOX_XYXY), ("cell phone", BOX_XYXY)])
    with pytest.raises(InputError) as exception_info:
        build_catalog(tmp_path, make_files("{stem}.png") | make_files("{stem}.xml", xml))
    _, knife_line, phone_line, remedy_line = str(exception_info.value).splitlines()
    assert "'knife': 6 objects" in knife_line
    assert "'cell phone': 3 objects" in phone_line
    assert "--classes='knife,cell phone'" in remedy_line


def test_resized_labels_option_handles_size_mismatch(tmp_path):
    files = {"a.png": make_png("a"), "a.xml": make_voc_xml_with_size(96, 192, (20, 40, 60, 64))}
    with pytest.raises(InputError, match=r"a\.xml: annotated at 96 × 192.*--resized-labels=scale"):
        build_catalog(tmp_path, files)
    assert build_catalog(tmp_path, resized_labels="scale").records[0].boxes_xyxy.tolist() == [BOX_XYXY]
    assert build_catalog(tmp_path, resized_labels="keep").records[0].boxes_xyxy.tolist() == [[20, 40, 48, 64]]


@pytest.mark.parametrize("file_format", ["png", "tiff"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_box_follows_exif_orientation(tmp_path, orientation, file_format):
    image = Image.new("L", (96, 48))
    image.paste(255, BOX_XYXY)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    image.save(buffer, file_format, exif=image.getexif())
    expected_xyxy = ImageOps.exif_transpose(image).getbbox()
    for xml in (make_voc_xml_with_size(96, 48, BOX_XYXY), make_voc_xml_with_size(48, 96, expected_xyxy)):
        catalog = build_catalog(tmp_path, {f"a.{file_format}": buffer.getvalue(), "a.xml": xml})
        assert catalog.records[0].objects[0].box_xyxy == expected_xyxy
        assert catalog.notes == []


def serialize_records(catalog, include_difficult):
    """Returns the records as plain values that can be compared for equality."""
    return [
        {
            "id": record.id,
            "fingerprint": record.fingerprint,
            "split": catalog.split_by_id.get(record.id),
            "name": (record.name.subject, record.name.view, record.name.session),
            "labels": record.labels.tolist(),
            "boxes_xyxy": record.boxes_xyxy.tolist(),
            "person_xyxy": str(record.person_xyxy),
            "difficult": record.difficult.tolist() if include_difficult else None,
        }
        for record in catalog.records
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("format_name", FORMATS)
def test_conversion_round_trip_is_lossless(tmp_path, format_name, seed):
    rng = np.random.default_rng(seed)
    classes = ["no", "小刀", "a: b"]
    split_by_id = {"ü 1.v2": "train", "p/x": "train", "q/x": "val", "test": "test", "0005": "val", "unlisted": None}
    people_rows = [f"{image_id},={split},front,{image_id}\n" for image_id, split in split_by_id.items()]
    files = {"people.csv": "scan,person,view,session\n" + "".join(people_rows)}
    for image_id, split in split_by_id.items():
        boxes_xyxy = np.sort(rng.choice(4 * 48, (4, 2, 2), replace=False) / 4, axis=1).reshape(4, 4)
        boxes_xyxy[:, 3] += 1
        elements = [build_object_element(classes[rng.integers(3)], box, rng.random() < 0.3) for box in boxes_xyxy[1:]]
        elements = [*elements[: rng.integers(4)], build_object_element("HUMAN", boxes_xyxy[0])]
        files |= {f"{image_id}.png": make_png(image_id), f"{image_id}.xml": serialize_xml(elements)}
        files[f"{split}.txt"] = files.get(f"{split}.txt", "") + f"{image_id}\n"
    original = build_catalog(tmp_path / "0", files, classes=classes)

    main(["convert", str(tmp_path / "0"), f"--format={format_name}", f"--out={tmp_path}/1", "--classes=no,小刀,a: b"])
    main(["convert", str(tmp_path / "1"), "--format=voc", f"--out={tmp_path}/2"])
    include_difficult = format_name != "yolo"
    for converted in (build_catalog(tmp_path / "1"), build_catalog(tmp_path / "2")):
        assert converted.classes == original.classes
        assert serialize_records(converted, include_difficult) == serialize_records(original, include_difficult)
    assert "'=train" in (tmp_path / "1" / "people.csv").read_text()


def test_converted_coco_loads_in_pycocotools_and_arrays_become_pngs(tmp_path):
    np.save(write_files(tmp_path / "in", {"a.xml": VOC_XML}) / "a.npy", np.eye(96, 48))
    main(["convert", str(tmp_path / "in"), "--format=coco", f"--out={tmp_path}/out", "--classes=knife"])
    ground_truth = COCO(*tmp_path.glob("out/annotations/*.json"))
    (image,) = ground_truth.loadImgs(1)
    annotations = ground_truth.loadAnns(ground_truth.getAnnIds(imgIds=1))
    assert [annotation["bbox"] for annotation in annotations] == [[10, 20, 20, 12]]
    np.testing.assert_array_equal(Image.open(tmp_path / "out/images" / image["file_name"]), np.eye(96, 48) * 255)


def test_yolo_export_has_layout_that_annotation_tools_require(tmp_path):
    """Label Studio lists only the top level of `images`. CVAT needs each YAML path to exist, and three levels."""
    source = write_files(tmp_path / "in", make_files("{split}/{stem}.png") | make_files("{split}/{stem}.xml", VOC_XML))
    main(["convert", str(source), "--format=yolo", f"--out={tmp_path}/out", "--classes=knife"])
    config = yaml.safe_load((tmp_path / "out/data.yaml").read_text())
    for stem, split in SPLIT_BY_ID.items():
        split_directory = tmp_path / "out" / split
        assert config[split] == f"{split}/images"
        assert (split_directory / "classes.txt").read_text() == "knife\n"
        assert (split_directory / f"images/{stem}.png").exists()
        assert (split_directory / f"labels/{stem}.txt").exists()

    files = serialize_annotations("yolo", [make_record(id="x")], ["knife"], {"x": "x.png"})
    assert yaml.safe_load(files["data.yaml"]) == {"train": "train.txt", "names": {0: "knife"}}
    assert files["train.txt"] == b"./default/images/x.png\n"
    assert "default/labels/x.txt" in files


def test_commands_do_not_overwrite_source(tmp_path):
    source = write_files(tmp_path / "in", make_files("{stem}.png") | make_files("{stem}.xml", VOC_XML))
    with pytest.raises(InputError, match="must not contain each other"):
        main(["convert", str(source), "--format=yolo", f"--out={source}/yolo"])
    main(["inspect", str(source), "--classes=knife", f"--coco={source}/ground_truth.json"])
    for path in source.glob("*.xml"):
        path.unlink()
    with pytest.raises(InputError, match="is an annotation file of the source"):
        main(["inspect", str(source), f"--coco={source}/ground_truth.json"])


@pytest.mark.parametrize("format_name", FORMATS)
def test_annotations_exported_without_images_are_read_next_to_them(tmp_path, format_name):
    image_paths = {"p/x": "p/x.png", "q/x": "q/x.png"}
    records = [make_record((1, 10.5, 20, 30, 32), id="p/x", size_hw=(96, 48)), make_record(id="q/x", size_hw=(96, 48))]
    write_files(tmp_path / "in" / "labels", serialize_annotations(format_name, records, ["gun", "knife"], image_paths))
    write_files(tmp_path / "in" / "scans", {path: make_png(path) for path in image_paths.values()})
    expected = [(record.id, record.objects) for record in records]
    for source in (tmp_path / "in", shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "in")):
        assert [(record.id, record.objects) for record in build_catalog(source).records] == expected


@pytest.mark.parametrize(
    ("yaml_path", "image_directory", "expected_split"),
    [
        ("../valid/images", "val/images", "val"),
        ("images/val", "images/Validation", "val"),
        ("valid.txt", "other/images", "val"),
        ("images/val2014", "images/val2017", None),
    ],
)
def test_yaml_split_path_matches_another_spelling_of_the_split(tmp_path, yaml_path, image_directory, expected_split):
    files = {
        "data.yaml": f"train: train/images\nval: {yaml_path}\n{YAML_NAMES}",
        "train/images/a.png": make_png("a"),
        "train/labels/a.txt": YOLO_LINE,
        f"{image_directory}/b.png": make_png("b"),
        f"{image_directory.replace('images', 'labels')}/b.txt": YOLO_LINE,
    }
    if yaml_path.endswith(".txt"):
        files["val.txt"] = "b.png"
    split_by_id = build_catalog(tmp_path, files).split_by_id
    assert (split_by_id["a"], split_by_id.get("b")) == ("train", expected_split)
