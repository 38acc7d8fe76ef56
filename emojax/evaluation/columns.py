"""Grouping rows by a column of the manifest, for `evaluate --by`."""

import re
from collections.abc import Sequence

from emojax.corpora import Utterance, casefold_name
from emojax.corpora.manifest.parser import COLUMNS
from emojax.corpora.names import normalise_name
from emojax.errors import UserError
from emojax.formatting import escape_name, format_list

MAX_VALUES = 1000
_CASE_SENSITIVE_COLUMNS = ("id", "dialogue", "speaker", "session", "script", "audio")


def group_by_column(turns: Sequence[Utterance], column: str) -> dict[str, list[int]]:
    """Returns the indices of the turns with each value of `column`, in natural order. An empty cell's value is "".

    Values that differ only as merged labels do are one, except names and ids. Raises `UserError` if the column is
    missing, empty, or has over `MAX_VALUES` values.
    """
    key, spellings, groups = casefold_name(column), dict[str, str](), dict[str, list[int]]()
    for index, turn in enumerate(turns):
        groups.setdefault(_get_cell(turn, key), []).append(index)
    merged_groups: dict[str, list[int]] = {}
    for cell, indices in groups.items():
        value = normalise_name(cell)
        value = value if key in _CASE_SENSITIVE_COLUMNS else spellings.setdefault(casefold_name(value), value)
        merged_groups.setdefault(value, []).extend(indices)
    if not any(merged_groups):
        filled_columns = [name for name in COLUMNS if any(_get_cell(turn, name) for turn in turns)]
        raise UserError(
            f"--by={escape_name(column)}: that column is missing or empty. "
            f"Name a column of the manifest, such as {format_list(filled_columns)}."
        )
    if len(merged_groups) > MAX_VALUES:
        raise UserError(
            f"--by={escape_name(column)}: that column has {len(merged_groups):,} different values, and the limit is "
            f"{MAX_VALUES:,}. Add a column that groups them, such as age bands."
        )
    return {value: sorted(merged_groups[value]) for value in sorted(merged_groups, key=_get_natural_sort_key)}


def _get_cell(turn: Utterance, column: str) -> str:
    value = dict(turn.extra_cells).get(column, getattr(turn, column) if column in COLUMNS else None)
    return "" if value is None else str(value)


def _get_natural_sort_key(value: str) -> tuple[bool, str]:
    """Sorts `9` before `10`, and the empty value last."""
    return not value, re.sub(r"\d+", lambda match: match[0].zfill(20), value.casefold())
