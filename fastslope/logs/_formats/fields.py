"""What the numbers in one line of a console log are called."""

import re
from typing import NamedTuple

from fastslope.logs._columns import names as meaning
from fastslope.logs._columns.names import is_counter, is_held_out, is_known, is_loss, is_phase
from fastslope.logs._columns.table import ABSENT, NUMBER, unique_names

_LONGEST_LINE = 1 << 16
_VALUE = (
    rf"[\['\"]? {{0,9}}(?P<value>(?>{NUMBER})(?:(?<![a-zA-Z])\w+?)??)"
    r"(?:(?![\w%]|:\d)|(?<=\.\d)(?=[A-Za-z]{3}))"  # another message may run into a number
)
_TOKEN = re.compile(
    r"(?<![\w./])(?P<word>[^\W\d](?:\w|[/.@'-](?=\w)){0,99}(?:\([A-Za-z]{1,20}\))?)"
    rf"(?:(?P<sign>['\")\]]? {{0,40}}[:=：|][ \t]{{0,40}}|[ \t]{{1,20}}|(?=\[)){_VALUE})?"
)
_LATE_VALUE = re.compile(rf"(?:/\d+)? ?(?:[:=]|is) {{0,2}}{_VALUE}")  # loss at step 5: 0.3
_EARLY_VALUE = re.compile(r"(?<= )(-?\d+\.\d+|-?nan) ((?:\w+ )?loss)(?:,|$)")  # 0.3 avg loss,
_STATED_PHASE = re.compile(r"\b(?:phase|mode|split|stage)['\"]? ?[:=] ?['\"]?(\w+)")
_RANK = re.compile(r"(?i)(?:(?<![a-z_])rank[ _:=]{0,2}|\[(?:default|gpu ?))(\d+)(?![\d.])")
_CLOCK = re.compile(r"(?:\d+[-/.]){1,2}\d+[ T_-]{1,3}\d+:\d[\d:.,]*")
_BAR = re.compile(r"%\||\[[=>.]{5}|[━█]|\b\dit \[|it/s|s/it")
_BAR_BEFORE = re.compile(r".*(?:it/s|s/it)\](?=.*loss)", re.IGNORECASE)
_UNNAMED = re.compile(
    r"(?<![\w./:=-])(?P<fraction>\d+) ?/ {0,2}(?P<end>\d+)(?![\d/]|[.:]\d)"
    r"|(?<=[\[,]) {0,2}(?P<bracketed>\d+)(?=\]|, {0,2}\d+\])"
    r"|^ *(?P<leading>\d+)(?::\s| +[|a-z])|\b(?P<items>\d+)(?:it \[|epoch)"
)
_NOT_NAMES = {"info", "debug", "warning", "and", "with", "the", "at", "done", "finished"}
_NOT_THE_COUNTER = {"global", "total", "max", "per", "best", "num", "warmup", "last", "from", "to"}

_CELL = re.compile(r"[^\s|│;]*[^\s|│;,]")
_NUMERIC_CELL = re.compile(rf'"?({NUMBER}(?:(?<![a-zA-Z])\w*)?)"?')
_DECIMAL_COMMA = re.compile(r"[-−]?\d+(,\d+([eE][-+]?\d+)?)?")


class NamedValue(NamedTuple):
    """`lead` is the word before the name, which tells one kind of line from another."""

    name: str
    start: int
    end: int
    lead: str = ""


def fields(line: str, phase: str = "") -> list[NamedValue]:
    """The numbers that a line names, and its counters, named or not.

    >>> [field.name for field in fields("[3/50] train loss: 0.5 | Val: loss=0.7")]
    ['train loss', 'Val loss', 'line counter', 'counter end']
    """
    line = line[:_LONGEST_LINE]
    if "it" in line and (bar := _BAR_BEFORE.match(line)):  # a print that followed an open bar
        line = _blanked(line, bar)
    found = []
    if rank := _RANK.search(line):
        found, line = [NamedValue("rank", *rank.span(1))], _blanked(line, rank)
    is_bar = _BAR.search(line) is not None
    if not is_bar and (clock := _CLOCK.search(line)):
        line = _blanked(line, clock)
    stated = _STATED_PHASE.search(line)
    found += _named(line, stated[1] if stated else phase)
    if not any(is_loss(it.name) for it in found) and (early := _EARLY_VALUE.search(line)):
        found.append(NamedValue(early[2], *early.span(1)))
    found += _unnamed(line, found, is_bar)
    names = unique_names([field.name for field in found])
    return [field._replace(name=name) for field, name in zip(found, names, strict=True)]


def _named(line: str, phase: str) -> list[NamedValue]:
    found: list[NamedValue] = []
    before: list[str] = []
    end, lead, promised = 0, "", ""
    for token in _TOKEN.finditer(line):
        word, value = token["word"], token["value"]
        if line[end : token.start()] not in (" ", " (", "["):
            before = []
        end = token.end()
        tag = re.sub(r"^\w+\((\w+)\)$", r"\1", word)  # as in Epoch(val)
        phase = tag if is_phase(tag) else phase
        if is_counter(word):
            before = [w for w in before[-1:] if w.lower() in _NOT_THE_COUNTER or is_counter(w)]
        name = " ".join([*before, word])
        # Validation lines often reuse the training lines' names.
        if is_held_out(phase) and not is_held_out(name) and not is_counter(name):
            name = f"{phase} {name}"
        if not value:
            promised = name if is_loss(word) else promised
            is_name = word.lower() not in _NOT_NAMES and "." not in word
            is_name &= line[token.start() - 1] != "="
            before, lead = [*before[-1:], word] if is_name else [], word
            continue
        is_whole = value.isdigit()
        # A count after a mere label is not its value, as in "Train: 3 [50/73]" or "INFO: 3/10".
        is_label = (is_whole and is_phase(word)) or (
            "." not in value and word.lower() in _NOT_NAMES
        )
        if (token["sign"].strip() or not is_whole or is_known(word)) and not is_label:
            found.append(NamedValue(name, *token.span("value"), lead))
            late = is_counter(word) and _LATE_VALUE.match(line, end)
            if late and (promised or not line[late.end() :].strip()):
                found.append(NamedValue(promised or "value", *late.span("value")))
            if before and is_phase(before[-1]) and is_loss(word):
                phase = ""  # "val loss: 1, lr: 2" qualifies one field, not the line
        elif is_phase(word) and line[end : end + 1] == " ":
            found.append(NamedValue(meaning.OUTER_COUNTER, *token.span("value")))
        before, lead = [], ""
    return found


def _unnamed(line: str, named: list[NamedValue], is_bar: bool) -> list[NamedValue]:
    """Counters such as [20] and 50/99. The last of them runs fastest."""
    names, taken = [field.name for field in named], {field.start for field in named}
    has_step = bool(meaning.step_names(names))
    counters = []
    for match in _UNNAMED.finditer(line):
        kind = "fraction" if match["end"] else match.lastgroup or ""
        # Beside a step, a leading number is the rank that Slurm puts there.
        if match.start(kind) not in taken and not (kind == "leading" and has_step):
            counters.append((match, kind))
    found = []
    if counters and (is_bar or not has_step):
        match, kind = counters.pop()
        found.append(
            NamedValue(meaning.BAR_COUNTER if is_bar else meaning.LINE_COUNTER, *match.span(kind))
        )
        if match["end"]:
            found.append(NamedValue(meaning.COUNTER_END, *match.span("end")))
    if counters and not meaning.epoch_names(names):
        match, kind = counters.pop()
        found.append(NamedValue(meaning.OUTER_COUNTER, *match.span(kind)))
    return found


def headers(line: str) -> list[list[str]]:
    """The ways in which a line of words may name the columns of the lines under it."""
    line = line.strip("#|│ \t")
    single, spaced = re.split(r"[\s|│]+", line), re.split(r"\s*[|│\t]\s*|\s{2,}", line)
    return [
        unique_names(names)
        for names in (single, spaced)
        if is_counter(names[0])
        or all(map(is_known, names))
        or (any(map(is_loss, names)) and (names is spaced or any(map(is_counter, names))))
    ]


def row(line: str, known_headers: dict[int, list[str]]) -> list[NamedValue]:
    """The cells of a row of numbers, named by the header of its width or else by their places."""
    bar = re.search(r": +\d+%", line)
    cells = list(_CELL.finditer(line, 0, bar.start() if bar else _LONGEST_LINE))
    if len(cells) == 1 and not _DECIMAL_COMMA.fullmatch(cells[0][0].strip('"')):
        cells = list(re.finditer(r"[^,\s]+", line))
    names = known_headers.get(len(cells)) or unique_names([""] * len(cells))
    found = []
    for name, cell in zip(names, cells, strict=True):
        # A counter may be written as 3/100.
        matches = _NUMERIC_CELL.match if is_counter(name) else _NUMERIC_CELL.fullmatch
        if number := matches(line, *cell.span()):
            found.append(NamedValue(name, *number.span(1)))
        elif found and cell[0].lower() in ABSENT:
            found.append(NamedValue(name, *cell.span()))
        elif is_known(name) or meaning.is_anonymous(name):
            return []
    if 2 * len(found) < len(cells):
        return []
    return found + (_unnamed(" " * bar.end() + line[bar.end() :], found, True) if bar else [])


def _blanked(line: str, match: re.Match[str]) -> str:
    return line[: match.start()] + "~" * len(match[0]) + line[match.end() :]
