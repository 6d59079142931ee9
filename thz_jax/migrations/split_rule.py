"""Infers the split rule that a model was trained with. Model files of formats 1 to 5 do not store it."""

from collections.abc import Callable


def infer_split_rule(current_rule: int, intensity_rule: int, count_leaked_scans: Callable[[int], int]) -> int:
    """Returns the split rule that puts the fewest of a model's training scans into val and test.

    Rules are tried from newest to oldest until one leaks no scan. Ties go to the newer rule.

    Args:
      current_rule: the rule to try first.
      intensity_rule: the model's. Only releases with intensity rule 1 had split rule 1.
      count_leaked_scans: maps a split rule to the number of val and test scans under that rule that the model was
        trained on. It is called at most once per rule, because each call opens a dataset.
    """
    earlier_rules = (2, 1) if intensity_rule == 1 else (2,)
    best_rule = current_rule
    min_leaked_count = count_leaked_scans(current_rule)
    for rule in earlier_rules:
        if not min_leaked_count:
            break
        leaked_count = count_leaked_scans(rule)
        if leaked_count < min_leaked_count:
            best_rule = rule
            min_leaked_count = leaked_count
    return best_rule
