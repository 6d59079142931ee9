from pathlib import Path

import pytest

from tfds_thz.names import ScanName
from thz_jax import InputError
from thz_jax.evaluation.calibration import infer_expected_views
from thz_jax.screening.people import PersonGrouper, compute_person_verdict, find_missing_views, parse_views

BOTH_VIEWS = ("front", "back")


@pytest.mark.parametrize(
    ("view_names", "expected_views", "missing_views"),
    [
        (["back", "front"], BOTH_VIEWS, ()),
        (["front"], BOTH_VIEWS, ("back",)),
        (["front", "front"], BOTH_VIEWS, ("back",)),
        (["front", "side"], BOTH_VIEWS, ("back",)),
        ([""], BOTH_VIEWS, ("",)),
        (["", ""], BOTH_VIEWS, ()),
        (["front", ""], BOTH_VIEWS, ()),
        (["front"], 1, ()),
        (["front", "back"], 3, ("",)),
    ],
)
def test_find_missing_views(view_names, expected_views, missing_views):
    assert find_missing_views(view_names, expected_views) == missing_views


def test_person_with_missing_view_is_never_clear():
    assert compute_person_verdict(["clear", "clear"], ()) == "clear"
    assert compute_person_verdict(["clear"], ("back",)) == "INCOMPLETE"
    assert compute_person_verdict([], ()) == "INCOMPLETE"
    assert compute_person_verdict(["clear", "UNSUITABLE"], ("",)) == "UNSUITABLE"
    assert compute_person_verdict(["UNREADABLE", "ALARM"], ("",)) == "ALARM"


def test_parse_views_accepts_only_distinct_names_or_a_count():
    assert parse_views("Front, back") == BOTH_VIEWS
    assert parse_views("3") == 3
    for text in ("0", "9" * 20, "", "-1", "front,front", "front,", "1,2"):
        with pytest.raises(InputError, match="views must be a count"):
            parse_views(text)


def test_expected_views_are_inferred_from_training_sessions():
    def make_sessions(count, *views):
        return [ScanName(view=view, session=f"{views}{index}") for index in range(count) for view in views]

    assert infer_expected_views(make_sessions(10, "back", "front") + make_sessions(5, "back")) == BOTH_VIEWS
    assert infer_expected_views(make_sessions(30, "front") + make_sessions(1, "back")) == ("front",)
    assert infer_expected_views(make_sessions(9, "side", "front", "back")) == (*BOTH_VIEWS, "side")
    assert infer_expected_views(make_sessions(5, "", "", "") + make_sessions(9, "", "")) == 3
    assert infer_expected_views([ScanName()] * 30 + make_sessions(1, "front")) == 0


@pytest.mark.parametrize("path_template", ["anna_{}_01", "{}_17", "18 {}", "19{}", "cy/{}", "{}/cy"])
def test_views_are_grouped_for_any_position_of_the_view_name(tmp_path, path_template):
    files = [tmp_path / f"{path_template.format(view)}.png" for view in BOTH_VIEWS]
    for inputs in ([tmp_path], files):
        grouper = PersonGrouper("names", BOTH_VIEWS, inputs)
        (row,) = grouper.aggregate_verdicts(zip(files, ("clear", "ALARM"), strict=True))
        assert (row.views, row.verdict, row.missing) == (2, "ALARM", "")
        (row,) = grouper.aggregate_verdicts([(files[0], "clear")])
        assert (row.views, row.verdict, row.missing) == (1, "INCOMPLETE", "back")


@pytest.mark.parametrize(
    ("files", "expected_views", "expected_verdict"),
    [
        (["back_office/1.png", "back_office/2.png"], BOTH_VIEWS, "clear"),  # a view name in a parent is ignored
        (["front/1.png", "front/2.png"], BOTH_VIEWS, "INCOMPLETE"),
        (["1.npy", "1.png"], BOTH_VIEWS, "INCOMPLETE"),  # one scan in two formats
        (["front.npy", "front.png"], 2, "INCOMPLETE"),
        (["scan.001", "scan.002"], BOTH_VIEWS, "clear"),
        (["front.png", "back.png", "x_left.png"], (*BOTH_VIEWS, "left"), "clear"),
        (["front.png", "back.png", "x_left.png"], (*BOTH_VIEWS, "left", "right"), "INCOMPLETE"),
    ],
)
def test_completeness_is_derived_from_file_paths(files, expected_views, expected_verdict):
    paths = [Path(file) for file in files]
    (row,) = PersonGrouper("one", expected_views, paths).aggregate_verdicts((path, "clear") for path in paths)
    assert row.verdict == expected_verdict
