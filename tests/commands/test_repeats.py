"""Repeated scans in `predict --people` and `predict --watch`, with a fake model."""

import os

import numpy as np
import pytest

from tests.commands.test_predict import encode_image
from tests.commands.watch_harness import FakeModel, encode_npy, make_pixels
from tests.support import write_files
from tfds_thz.synthetic import draw_scan
from thz_jax.api.prediction import predict_files
from thz_jax.screening import batch, repeats

FRONT_PIXELS, BACK_PIXELS = (draw_scan(np.random.default_rng(seed), [])[0] for seed in range(2))
FRONT_PNG = encode_image(FRONT_PIXELS)
BACK_PNG = encode_image(BACK_PIXELS)
FRONT_JPEG = encode_image(FRONT_PIXELS, "JPEG", quality=75)


def run_batch(harness, files, people="names"):
    """Runs `predict` on `files`, and returns its count of inconclusive results."""
    write_files(harness.input_directory, files)
    return predict_files([harness.input_directory], harness.output_directory, people=people, load_model=FakeModel)


def move_file(harness, old_name, new_name):
    os.renames(harness.input_directory / old_name, harness.input_directory / new_name)
    harness.advance_clock(0.5)


def test_batch_marks_a_repeat_of_an_own_view_or_of_another_person(harness):
    files = {"a_back.png": FRONT_PNG, "a_front.jpg": FRONT_JPEG, "b_back.png": BACK_PNG, "b_front.png": FRONT_PNG}
    assert run_batch(harness, files) == 2
    repeat_row = ("UNSUITABLE", "the scan repeats in/a_back.png")
    assert harness.read_rows("verdict", "detail") == [("clear", ""), repeat_row] * 2
    assert harness.read_people() == [(2, "UNSUITABLE")] * 2
    assert run_batch(harness, files, people=None) == 0


def test_batch_compares_own_views_however_far_apart_they_are_listed(harness, monkeypatch):
    monkeypatch.setattr(batch, "_RECENT_FILE_COUNT", 1)
    run_batch(harness, {"back/a.png": FRONT_PNG, "back/b.png": BACK_PNG, "front/a.png": FRONT_PNG})
    assert harness.read_people() == [(2, "UNSUITABLE"), (1, "INCOMPLETE")]


def test_repeated_alarm_stays_an_alarm(harness):
    run_batch(harness, dict.fromkeys(("back.png", "front.png"), harness.make_png("threat")))
    assert harness.read_verdicts() == ["ALARM", "ALARM"]
    assert harness.read_rows("detail")[1][0].endswith("; the scan repeats in/back.png")


@pytest.mark.parametrize("watch", [False, True])
def test_scanner_that_saves_each_view_in_two_formats_is_not_repeating(harness, watch):
    files = {}
    for seed, view in enumerate(("front", "back")):
        pixels = make_pixels("clean", seed)
        files |= {f"{view}.png": encode_image(pixels), f"{view}.npy": encode_npy(pixels)}
    if watch:
        with harness.open_watch(people="names"):
            for name, content in files.items():
                harness.write_scan(name, content, wait_s=0.3)
            harness.advance_clock(2)
    else:
        run_batch(harness, files)
    assert harness.read_people() == [(4, "clear")]


def test_watch_marks_a_repeated_view_also_after_a_restart(harness, capsys):
    with harness.open_watch(people="names"):
        harness.write_scan("a_front.png", FRONT_PNG)
        harness.write_scan("a_back.jpg", FRONT_JPEG)
    assert "a_back.jpg: UNSUITABLE the scan repeats the front view of this screening" in capsys.readouterr().out
    with harness.open_watch(people="names"):
        harness.write_scan("b_front.png", FRONT_PNG)
        harness.write_scan("b_back.png", BACK_PNG)
    assert harness.read_rows("detail")[2:] == [("the scan repeats the front view of screening 1 (a_front.png)",), ("",)]
    assert harness.read_people() == [(2, "UNSUITABLE")] * 2
    assert harness.failure_count == 1


@pytest.mark.parametrize("people", ["names", None])
@pytest.mark.parametrize("directory", ["", "lane1/"])
def test_frozen_scanner_with_reused_names_clears_nobody_else(harness, directory, people):
    with harness.open_watch(people=people):
        for _ in range(3):
            harness.write_scan(f"{directory}front.png", FRONT_PNG)
            harness.write_scan(f"{directory}back.png", BACK_PNG)
    assert harness.read_verdicts() == ["clear"] * 2 + ["UNSUITABLE"] * 4


def test_watch_compares_with_a_bounded_number_of_screenings_and_always_with_its_own(harness, monkeypatch):
    monkeypatch.setattr(repeats, "RECENT_SCREENING_COUNT", 1)
    with harness.open_watch(people="names"):
        harness.write_scan("a_front.png", FRONT_PNG)
        harness.write_scan("b_front.png", BACK_PNG)
        for person in "cd":
            harness.write_scan(f"{person}_front.png")
        harness.write_scan("a_back.png", FRONT_PNG)
        harness.write_scan("e_front.png", BACK_PNG)
    assert harness.read_verdicts() == ["clear"] * 4 + ["UNSUITABLE", "clear"]


def test_file_that_is_delivered_again_under_a_unique_name_keeps_its_verdict(harness, capsys):
    with harness.open_watch(people="names", views=1):
        for person in "abcd":
            harness.write_scan(f"{person}.png")
        for _ in range(2):
            harness.write_scan("e.png", FRONT_PNG, wait_s=3)
    assert harness.read_people() == [(1, "clear")] * 5
    assert "e.png was written again with the same content" in capsys.readouterr().err


def test_view_that_is_written_twice_in_succession_is_no_repeat(harness):
    with harness.open_watch(people="names"):
        for name, content in (("front.png", FRONT_PNG), ("front.png", FRONT_PNG), ("back.png", BACK_PNG)):
            harness.write_scan(name, content)
    assert harness.read_people() == [(1, "INCOMPLETE"), (2, "clear")]


@pytest.mark.parametrize(("new_prefix", "expected_verdict"), [("done/a", "clear"), ("b", "UNSUITABLE")])
def test_complete_screening_can_be_archived_but_not_renamed_to_another_person(harness, new_prefix, expected_verdict):
    with harness.open_watch(people="names"):
        for view in ("front", "back"):
            harness.write_scan(f"a_{view}.png")
        for view in ("front", "back"):
            move_file(harness, f"a_{view}.png", f"{new_prefix}_{view}.png")
    assert harness.read_people() == [(2, "clear"), (2, expected_verdict)]


@pytest.mark.parametrize(("old_name", "expected_verdict"), [("tmp1234", "clear"), ("a_front.png", "UNSUITABLE")])
def test_renamed_file_is_a_repeat_only_within_its_screening(harness, old_name, expected_verdict):
    with harness.open_watch(people="names"):
        harness.write_scan(old_name)
        move_file(harness, old_name, "a_back.png")
    assert harness.read_verdicts() == ["clear", expected_verdict]
