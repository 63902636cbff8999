"""Users' histories, from a MovieLens ratings file or generated."""

import csv
import datetime
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

ENCODING = "utf-8-sig"  # UTF-8, with or without a byte order mark
SHORTEST = 3  # one item to hold out, and a pair to learn from
COLUMNS = {
    "user": ("user", "userid"),
    "item": ("item", "itemid", "movie", "movieid"),
    "timestamp": ("timestamp", "time"),
}
UNSPLIT_RATING = re.compile(r"(\d+\W+){3,}\d+\W*")  # with another separator than the file's


class RatingsError(ValueError):
    pass


class Rating(NamedTuple):
    item: int  # its number
    time: int  # in whole seconds


@dataclass(frozen=True)
class Histories:
    source: str
    item_ids: list[str]  # the file's name for each item number
    users: list[list[Rating]]  # oldest first


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells, without blank lines."""
    lines = text.replace("::", "\t").split("\n")
    sample = [line for line in lines[:200] if line.strip()]
    separator = next(
        (mark for mark in "\t;|," if 2 * sum(mark in line for line in sample) >= len(sample)), " "
    )
    reader = csv.reader((line.strip(" \x1a") for line in lines), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            # A note may run over several lines. One that holds a row's separators has swallowed ratings.
            if reader.line_num > line and any(cell.count(separator) >= 2 for cell in cells):
                raise csv.Error
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:  # also the reader's own, when such a cell outgrows its limit
        raise RatingsError(f"line {line}: a quote opens here, and does not close on this line") from None


def _header(cells: list[str], is_comment: bool) -> list[int] | None:
    """Where the user, the item and the timestamp are, if this line names them."""
    names = [re.sub(r":.*|[^a-z]", "", cell.lower()) for cell in cells]
    places = [[i for i, name in enumerate(names) if name in aliases] for aliases in COLUMNS.values()]
    missing = [column for column, found in zip(COLUMNS, places, strict=True) if not found]
    if len(missing) == 1 and not is_comment:
        raise ValueError(f"the header names no {missing[0]} column")
    if not missing and any(len(found) > 1 for found in places):
        raise ValueError("the header names a column twice")
    return None if missing else [found[0] for found in places]


def _whole_number(text: str) -> int | None:
    """Also as a spreadsheet shows it: with thousands marks, or with zeros after the point."""
    if re.fullmatch(r"\d{1,3}([,. '’\u00a0\u202f]\d{3})+", text):
        return int(re.sub(r"\D", "", text))
    match = re.fullmatch(r"['+]?(\d+)([.,]0+)?", text)
    return int(match[1]) if match else None


def _id(column: str, text: str) -> int:
    if (number := _whole_number(text)) is None:
        raise ValueError(f"the {column} must be a whole number, got {text!r}")
    return number


def _seconds(text: str) -> float:
    if (number := _whole_number(text)) is not None and number < 2**63:  # the model's times are int64
        return number
    try:
        moment = datetime.datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise ValueError(
            f"the timestamp must be whole seconds or like 1998-03-31 17:05:00, got {text!r}"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()


def _events(text: str) -> Iterator[tuple[int, int, float]]:
    """Each rating's user, item and time."""
    places, columns = None, 0
    for line, cells in _rows(text):
        try:
            # A line with two numbers is a rating, even if it starts with #REF! or has the title "Time".
            numbers = sum(_whole_number(cell) is not None for cell in cells)
            is_comment = numbers < 2 and cells[0].startswith("#")
            filled = [i for i, cell in enumerate(cells) if cell]
            if numbers < 2 and (named := _header(cells, is_comment)):
                places, columns = named, filled[-1] + 1
                continue
            if is_comment or (places is None and not numbers and not UNSPLIT_RATING.fullmatch(cells[0])):
                continue  # the latter is a title
            if places is None:
                if len(filled) != 4:
                    raise ValueError(
                        f"without a header, expected user, item, rating and timestamp, got {cells}"
                    )
                places, columns = [filled[0], filled[1], filled[3]], filled[3] + 1
            if not max(places) <= filled[-1] < columns:
                raise ValueError(f"expected {columns} columns, got {cells}")
            user, item, timestamp = [cells[place] for place in places]
            yield _id("user", user), _id("item", item), _seconds(timestamp)
        except ValueError as error:
            raise RatingsError(f"line {line}: {error}") from None


def read(path: Path, encoding: str = ENCODING) -> Histories:
    """Reads `u.data`, `ratings.dat`, `ratings.csv` or RecBole's `.inter`. Any rating counts as a view."""
    by_user = defaultdict(list)
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        raise RatingsError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeError as error:
        raise RatingsError(
            f"{path}: {error}. Give its --encoding, such as utf-16 or cp1252. "
            "If it is an archive or a workbook, unpack it or save it as CSV"
        ) from None
    try:
        for user, item, time in _events(text):
            by_user[user].append((time, item))
    except RatingsError as error:
        raise RatingsError(f"{path}: {error}") from None
    # Many ratings share a second. Ordering those by item would leak an easy pattern, so they keep the file's.
    users = [sorted(by_user[user], key=lambda event: event[0]) for user in sorted(by_user)]
    users = [events for events in users if len(events) >= SHORTEST]
    if not users:
        raise RatingsError(f"{path}: found no user with at least {SHORTEST} ratings")
    ids = sorted({item for events in users for _, item in events})
    number = {item: index for index, item in enumerate(ids)}
    histories = [[Rating(number[item], int(time)) for time, item in events] for events in users]
    return Histories(str(path), list(map(str, ids)), histories)


def generate(users: int = 256, items: int = 200) -> Histories:
    """Walks in small random steps along a ring of items, so the last item predicts the next."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(5, 40, (users,), generator=generator).tolist()
    steps = torch.randint(1, 5, (users, 40), generator=generator)
    walks = (torch.randint(items, (users, 1), generator=generator) + steps.cumsum(1)) % items
    times = (10**steps).cumsum(1)  # a longer step takes longer
    rows = zip(walks.tolist(), times.tolist(), lengths, strict=True)
    histories = [list(map(Rating, walk, moments))[:length] for walk, moments, length in rows]
    return Histories("generated data, not real ratings", list(map(str, range(items))), histories)
