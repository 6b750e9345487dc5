"""Reads JSON: a document such as `trainer_state.json`, or the records of JSON Lines."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from .lines import Pairs, leading_number
from .names import EVALUATION, as_evaluation

SPLIT_FIELDS = ("mode", "split", "phase", "stage", "type", "event")
"""Fields whose text may say that a row is of an evaluation."""
NAME_FIELDS = ("key", "tag", "metric", "name")
"""Fields whose text names the row's `value`, in a log with a row for each number."""


def records_in(document: Any) -> list[Any]:
    """A list of records, the longest such list in an object, or an object of columns turned into one."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else []
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if tables := [value for value in lists.values() if isinstance(value[0], dict)]:
        return max(tables, key=len)
    return [dict(zip(lists, row)) for row in zip_longest(*lists.values())] or [document]


def read_record(record: Any) -> Pairs:
    if not isinstance(record, dict):
        return (), []
    if "value" not in record and set(map(type, values := list(record.values()))) == {float}:
        return tuple(record), values  # The usual case, and several times quicker.
    numbers = dict(_numbers(record, ""))
    if "value" in numbers:
        name = next((record[field] for field in NAME_FIELDS if isinstance(record.get(field), str)), "value")
        numbers[name] = numbers.pop("value")
    for field in SPLIT_FIELDS:
        if field in record and str(record[field]).lower() in EVALUATION:
            numbers = {as_evaluation(name): value for name, value in numbers.items()}
    return tuple(numbers), list(numbers.values())


def _numbers(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    """Integers are floats already, since that is how the callers have `json` parse them."""
    for name, value in record.items():
        if isinstance(value, float):
            yield prefix + name, value
        elif isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, list) and len(value) > 0 and isinstance(value[0], float) and "lr" in name:
            yield prefix + name, value[0]  # A rate for each parameter group.
        elif isinstance(value, str) and len(value) < 64 and (number := leading_number(value)) is not None:
            yield prefix + name, number
