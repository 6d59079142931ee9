"""The pairing of views in `predict --watch`, where the scanner may reuse the same file names for every person."""

import contextlib

import numpy as np
import pytest

PATH_TEMPLATES = ["{}.png", "lane1/{}.png", "scan_{}.png"]
CLEAR = (2, "clear")
INCOMPLETE = (1, "INCOMPLETE")


def write_views(harness, path_template, *events):
    """Writes a new scan for each view name in `events`, and advances the clock for each number of seconds."""
    for event in events:
        if isinstance(event, str):
            harness.write_scan(path_template.format(event), wait_s=0.3)
        else:
            harness.now_s += event


@pytest.mark.parametrize("path_template", PATH_TEMPLATES)
def test_old_view_is_not_paired_with_a_new_one_at_startup(harness, path_template, capsys):
    harness.write_scan(path_template.format("back"), wait_s=0)
    harness.now_s += 3600
    harness.write_scan(path_template.format("front"), wait_s=0)
    with harness.open_watch(people="names"):
        harness.advance_clock(0.5)
    assert harness.read_people() == [INCOMPLETE, INCOMPLETE]
    assert "it is 3600.0 s from the previous view, and --views-within is 15" in capsys.readouterr().err


@pytest.mark.parametrize("path_template", PATH_TEMPLATES[:2])
@pytest.mark.parametrize("first_gap_s", [17, 6])
def test_lost_first_view_shifts_no_later_pair(harness, path_template, first_gap_s):
    with harness.open_watch(people="names"):
        write_views(harness, path_template, "back", first_gap_s, "front", 3, "back", 3, "front", 6, "back")
    assert harness.read_people() == [INCOMPLETE, CLEAR, CLEAR]


def test_unnamed_views_are_paired_in_the_order_of_their_stems(harness):
    with harness.open_watch(people="folders"):
        write_views(harness, "{}.png", "9", 3, "10", 3, "10", 3, "9", 3, "10")
    assert harness.read_people() == [CLEAR, INCOMPLETE, CLEAR]


@pytest.mark.parametrize(
    ("views", "expected_people"), [(("back", "front"), [CLEAR] * 2), (("front", "back"), [INCOMPLETE] * 4)]
)
def test_scanner_that_starts_with_the_back_view_requires_that_order_in_views(harness, views, expected_people):
    with harness.open_watch(people="names", views=views):
        write_views(harness, "{}.png", "back", 4, "front", 5, "back", 4, "front")
    assert harness.read_people() == expected_people


def test_lost_view_of_a_scanner_that_writes_its_views_together_in_any_order(harness):
    with harness.open_watch(people="names"):
        write_views(harness, "{}.png", "back", "front", 5, "front", 5, "back", "front")
    assert harness.read_people() == [CLEAR, INCOMPLETE, CLEAR]


def test_lost_view_shifts_no_pair_when_all_files_arrive_in_quick_succession(harness):
    with harness.open_watch(people="names"):
        write_views(harness, "{}.png", "front", "back", "back", "front", "back")
    assert harness.read_people() == [CLEAR, INCOMPLETE, CLEAR]


def test_unique_names_are_paired_in_any_order_across_a_pause_and_a_restart(harness):
    path_templates = [f"{person}_{{}}.png" for person in range(5)]
    for view in ("back", "front"):
        with harness.open_watch(people="names"):
            for path_template in path_templates:
                write_views(harness, path_template, view, 60)
    assert harness.read_people() == [CLEAR] * 5


def test_two_lanes_are_not_mistaken_for_unique_names(harness):
    with harness.open_watch(people="names"):
        write_views(harness, "lane1/{}.png", "front", 3, "back")
        write_views(harness, "lane2/{}.png", "back", 17, "front", 3, "back")
    assert harness.read_people() == [CLEAR, INCOMPLETE, CLEAR]


@pytest.mark.parametrize("seed", range(9))
def test_no_screening_joins_two_people_and_undisturbed_people_are_clear(harness, seed):
    """Simulates a lane with pauses, restarts, downtimes and lost views, of which no two are consecutive."""
    rng = np.random.default_rng(seed)
    path_template = PATH_TEMPLATES[seed % len(PATH_TEMPLATES)]
    person_by_time = {}
    disturbed_people = set()
    person_count = 10
    is_previous_view_lost = False
    remaining_downtime_views = 0
    with contextlib.ExitStack() as watch:
        watch.enter_context(harness.open_watch(people="names"))
        for person in range(person_count):
            for view in ("front", "back"):
                is_pause = view == "front" and rng.random() < 0.25
                harness.now_s += rng.choice([16, 3600]) if is_pause else rng.uniform(2.5, 4.5)
                if not remaining_downtime_views and rng.random() < 0.12:
                    watch.close()
                    remaining_downtime_views = rng.integers(1, 4)
                is_previous_view_lost = (is_pause or not is_previous_view_lost) and rng.random() < 0.2
                if is_previous_view_lost or remaining_downtime_views:
                    disturbed_people.add(person)
                if not is_previous_view_lost:
                    person_by_time[round(harness.now_s, 2)] = person
                    harness.write_scan(path_template.format(view), wait_s=0 if remaining_downtime_views else 0.3)
                if remaining_downtime_views:
                    remaining_downtime_views -= 1
                    if not remaining_downtime_views:
                        watch.enter_context(harness.open_watch(people="names"))
                        harness.advance_clock(0.3)
    with harness.open_watch(people="names"):
        harness.advance_clock(0.3)
        screenings = harness.log.list_last_screenings(2 * person_count)

    people_by_screening = [{person_by_time[round(scan.modified_s, 2)] for scan in row.scans} for row in screenings]
    assert all(len(people) == 1 for people in people_by_screening)
    verdicts = [verdict for _, verdict in harness.read_people()]
    clear_people = {
        min(people) for people, verdict in zip(people_by_screening, verdicts, strict=True) if verdict == "clear"
    }
    # The order of the views is in doubt until one screening is complete.
    assert clear_people >= set(range(min(clear_people), person_count)) - disturbed_people
