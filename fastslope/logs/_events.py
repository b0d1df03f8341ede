"""TensorBoard event files: checksummed records, each an Event protocol buffer."""

import functools
import struct
from typing import Any

import google_crc32c
import numpy as np
import polars as pl
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from fastslope.logs._log import LogError
from fastslope.logs._table import Table, entry_place

_Field = descriptor_pb2.FieldDescriptorProto
# A field's type, and a value that no log holds.
_INTEGER = (_Field.TYPE_INT64, -(2**62) - 12345)
_FLOAT = (_Field.TYPE_FLOAT, -12345 * 2.0**-149)
_DOUBLE = (_Field.TYPE_DOUBLE, -12345 * 2.0**-1074)
_BYTES = (_Field.TYPE_BYTES, b"\xff\x00\xff")
_DTYPES = {1: "<f4", 2: "<f8"}  # DT_FLOAT and DT_DOUBLE


def is_event_file(data: bytes) -> bool:
    return len(data) >= 12 and _checksums([data[:8]])[0] == int.from_bytes(data[8:12], "little")


def read_events(data: bytes, notes: list[str]) -> list[Table]:
    """One table for each tag that holds scalars."""
    events = _records(data, notes)
    steps = np.zeros(len(events))
    owners, found = _column(events, (2,), _INTEGER)  # Event.step, left out when it is 0
    steps[owners] = found
    event_of_value, values = _column(events, (5, 1), _BYTES)  # Event.summary.value
    owners, tags = _column(values.tolist(), (1,), _BYTES)  # Value.tag
    steps, values = steps[event_of_value[owners]], values[owners]
    groups = (
        pl.DataFrame({"tag": tags.tolist()}).with_row_index().group_by("tag", maintain_order=True)
    )
    rows = {tag: part["index"].to_numpy() for (tag,), part in groups}
    scalar = _scalars([values[at[0]] for at in rows.values()]).is_not_null()
    return [
        _table(tag.decode(errors="replace"), steps[at], values[at])
        for (tag, at), wanted in zip(rows.items(), scalar, strict=True)
        if wanted
    ]


def _table(tag: str, steps: np.ndarray, values: np.ndarray) -> Table:
    def cells(name: str) -> pl.Series:
        return _scalars(values.tolist()) if name == tag else pl.Series(steps)

    return Table(["step", tag], cells, entry_place)


def _records(data: bytes, notes: list[str]) -> list[bytes]:
    records = []
    length_at = struct.Struct("<Q").unpack_from
    start, size = 0, len(data)
    while start + 16 <= size:
        end = start + 12 + length_at(data, start)[0]
        if end + 4 > size:
            break
        records.append(data[start + 12 : end])
        start = end + 4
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


def _scalars(values: list[bytes]) -> pl.Series:
    """The number in each Value, or null: its simple_value, or its tensor of one float."""
    result = pl.repeat(None, len(values), dtype=pl.Float64, eager=True)
    for path, kind in (((2,), _FLOAT), ((8, 4), _BYTES), ((8, 5), _FLOAT), ((8, 6), _DOUBLE)):
        owners, found = _column(values, path, kind)
        if kind is _BYTES:  # tensor_content, to be read by the tensor's dtype
            typed, codes = _column(values, (8, 1), _INTEGER)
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
    try:
        found = field(reader.FromString(boundary.SerializeToString().join(messages)))
    except message.DecodeError as error:
        raise LogError("the file's records are not TensorBoard events") from error
    if not found:
        return np.empty(0, int), np.empty(0, object)
    values = np.array(found[:], object) if kind is _BYTES else np.array(found)
    is_marker = values == np.array(marker, values.dtype)
    if is_marker.sum() != max(len(messages) - 1, 0):
        raise LogError("the file's records are not TensorBoard events")
    return np.cumsum(is_marker)[~is_marker], values[~is_marker]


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
