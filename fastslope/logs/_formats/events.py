"""TensorBoard event files: checksummed records, each an Event protocol buffer."""

import functools
import itertools
import struct
from typing import Any

import google_crc32c
import numpy as np
import polars as pl
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from fastslope.logs._columns.table import Columns
from fastslope.logs._log import EVENTS, LogError

_Field = descriptor_pb2.FieldDescriptorProto
# A field's type, and a value that no log holds.
_INTEGER = (_Field.TYPE_INT64, -(2**62) - 12345)
_FLOAT = (_Field.TYPE_FLOAT, -12345 * 2.0**-149)
_DOUBLE = (_Field.TYPE_DOUBLE, -12345 * 2.0**-1074)
_BYTES = (_Field.TYPE_BYTES, b"\xff\x00\xff")
_TAG = (_Field.TYPE_BYTES, b"\xff")
_BATCH = 4096  # messages that fit in the processor's cache
_DTYPES = {1: "<f4", 2: "<f8"}  # DT_FLOAT and DT_DOUBLE


def is_event_file(data: bytes) -> bool:
    return len(data) >= 12 and _checksums([data[:8]])[0] == int.from_bytes(data[8:12], "little")


def read(data: bytes, notes: list[str]) -> list[Columns]:
    """One table for each tag that holds scalars."""
    events = _records(data, notes)
    steps = np.zeros(len(events))
    owners, found = _column(events, (2,), _INTEGER)  # Event.step, left out when it is 0
    steps[owners] = found
    path: tuple[int, ...] = (5, 1)  # Event.summary.value
    owners, tags = _column(events, (*path, 1), _TAG)
    if np.any(owners[1:] == owners[:-1]):  # an event holds several values, so take them apart
        owners, found = _column(events, path, _BYTES)
        steps, events, path = steps[owners], found.tolist(), ()
        owners, tags = _column(events, (1,), _TAG)
    steps, values = steps[owners], np.fromiter(events, object, len(events))[owners]
    first_row: dict[bytes, int] = {}
    groups = np.fromiter(map(first_row.setdefault, tags, itertools.count()), int, len(tags))
    order = np.argsort(groups, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    rows = dict(zip(first_row, parts, strict=False))
    scalar = _scalars([values[at[0]] for at in rows.values()], path).is_not_null()
    return [
        _table(tag.decode(errors="replace"), steps[at], values[at], path)
        for (tag, at), wanted in zip(rows.items(), scalar, strict=True)
        if wanted
    ]


def _table(tag: str, steps: np.ndarray, values: np.ndarray, path: tuple[int, ...]) -> Columns:
    def cells(name: str) -> pl.Series:
        return _scalars(values.tolist(), path) if name == tag else pl.Series(steps)

    return Columns(EVENTS, ["step", tag], cells)


def _records(data: bytes, notes: list[str]) -> list[bytes]:
    records = []
    length_at = struct.Struct("<Q").unpack_from
    start, last = 0, len(data) - 16
    while start <= last and (end := start + length_at(data, start)[0]) <= last:
        records.append(data[start + 12 : end + 12])
        start = end + 16
    size = len(data)
    ends = np.cumsum(np.fromiter(map(len, records), np.int64, len(records)) + 16)
    stored = np.ndarray((size - 3,), "<u4", data, strides=(1,))[ends - 4]
    damaged = np.flatnonzero(stored != _checksums(records))
    if damaged.size or (start + 12 <= size and not is_event_file(data[start : start + 12])):
        number = (damaged[0] if damaged.size else len(records)) + 1
        raise LogError(f"record {number:,} of the event file is damaged: its checksum is wrong")
    if start < size:
        notes.append("Ignored a half-written last record.")
    return records


def _checksums(records: list[bytes]) -> np.ndarray:
    crc = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    return ((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)


def _scalars(values: list[bytes], path: tuple[int, ...]) -> pl.Series:
    """The number in each Value, or null: its simple_value, or its tensor of one float."""
    result = pl.repeat(None, len(values), dtype=pl.Float64, eager=True)
    for field, kind in (((2,), _FLOAT), ((8, 4), _BYTES), ((8, 5), _FLOAT), ((8, 6), _DOUBLE)):
        owners, found = _column(values, path + field, kind)
        if kind is _BYTES:  # tensor_content, to be read by the tensor's dtype
            typed, codes = _column(values, (*path, 8, 1), _INTEGER)
            for code, dtype in _DTYPES.items():
                fits = np.isin(owners, typed[codes == code])
                fits &= np.fromiter(map(len, found), int) == np.dtype(dtype).itemsize
                numbers = np.frombuffer(b"".join(found[fits]), dtype)
                result.scatter(owners[fits], numbers.astype(float))
        else:
            alone = np.bincount(owners, minlength=len(values))[owners] == 1
            result.scatter(owners[alone], found[alone].astype(float))
        if not result.has_nulls():
            break
    return result


def _column(
    messages: list[bytes], path: tuple[int, ...], kind: tuple[int, Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Every value of one field, with the index of the message that holds it.

    Joined messages parse as one, in which a repeated field lists the values of them all. That
    takes one call rather than one a message. A marker between the messages tells them apart.
    """
    field_type, marker = kind
    reader = _reader(path, field_type)

    def field(parsed: Any) -> Any:
        return functools.reduce(getattr, ["field"] * len(path), parsed)

    boundary = reader()
    field(boundary).append(marker)
    separator = boundary.SerializeToString()
    owners, values = [np.empty(0, int)], []
    for start in range(0, len(messages), _BATCH):
        batch = messages[start : start + _BATCH]
        try:
            parsed = field(reader.FromString(separator.join(batch)))
        except message.DecodeError as error:
            raise LogError("the file's records are not TensorBoard events") from error
        found = np.array(parsed[:], object) if isinstance(marker, bytes) else np.array(parsed)
        is_marker = found == np.array(marker, found.dtype)
        if is_marker.sum() != len(batch) - 1:
            raise LogError("the file's records are not TensorBoard events")
        owners.append(start + np.cumsum(is_marker)[~is_marker])
        values.append(found[~is_marker])
    return np.concatenate(owners), np.concatenate(values or [np.empty(0, object)])


@functools.cache
def _reader(path: tuple[int, ...], field_type: int) -> Any:
    """A message class that knows only the field with these numbers, and takes it as repeated."""
    schema = descriptor_pb2.FileDescriptorProto(name="column.proto")
    for depth, number in enumerate(path):
        field = schema.message_type.add(name=f"Level{depth}").field.add(name="field", number=number)
        if depth + 1 < len(path):
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".Level{depth + 1}"
            field.label = _Field.LABEL_OPTIONAL
        else:
            field.type, field.label = field_type, _Field.LABEL_REPEATED
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Level0"))
