"""Converting between `sensor_msgs/PointCloud2` and `PointCloud`."""

from typing import Any

import numpy as np

from pointmill.cloud import FARTHEST, PointCloud
from pointmill.formats.drives.ros.messages import POINTS, new
from pointmill.formats.pcd import SHIFTS
from pointmill.formats.protocol import DamageError
from pointmill.formats.schema import Schema

_TYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"], 1))
_WRITTEN = {np.dtype(_TYPES[number]): number for number in range(1, 9)}  # those that Humble has
_CHANNELS, _PACKED = ("red", "green", "blue"), ("rgb", "rgba")
_MOST_POINT_BYTES = 2**20
_FARTHEST_FLOAT32 = 2**14  # metres, within which it holds a millimetre


def records_of(message: Any) -> tuple[np.ndarray, Schema]:
    """A view of a message's points as rows and columns of records, and the meaning of these."""
    order, step = ">" if message.is_bigendian else "<", message.point_step
    if step > _MOST_POINT_BYTES:
        raise DamageError(f"it claims {step:,} bytes a point")
    layout: dict[str, Any] = {}
    for field in message.fields:
        if field.datatype in _TYPES and field.name.strip("_"):  # PCL names its padding `_`
            kind = np.dtype(order + _TYPES[field.datatype])
            if field.offset + kind.itemsize * max(field.count, 1) <= step:
                kind = np.dtype((kind, (field.count,))) if field.count > 1 else kind
                layout[field.name] = kind, field.offset
    rows, columns, size = message.height, message.width, len(message.data)
    if not rows * columns and not layout:
        layout, step = {axis: (np.dtype("f4"), 0) for axis in "xyz"}, 4
    formats, offsets = ([value[n] for value in layout.values()] for n in (0, 1))
    dtype = np.dtype({"names": [*layout], "formats": formats, "offsets": offsets, "itemsize": step})
    schema = Schema.of(dtype)
    if any(dtype[axis].shape for axis in schema.axes):
        raise DamageError("it has several values for one coordinate")
    if not rows * columns:
        return np.empty((0, 0), dtype), schema
    # Drivers leave `row_step` at 0, or give it the size of the whole cloud.
    for row_step in (max(message.row_step, columns * step), columns * step):
        if (rows - 1) * row_step + columns * step <= size:
            strides = row_step, step
            return np.ndarray((rows, columns), dtype, message.data, strides=strides), schema
    raise DamageError(f"it has {size:,} bytes for {rows * columns:,} points of {step} bytes")


def cloud_of(message: Any) -> PointCloud:
    """The returns of a message. Beams that had none, which are NaN or 0, 0, 0, are left out."""
    records, schema = records_of(message)
    x, y, z = (records[axis] for axis in schema.axes)
    with np.errstate(invalid="ignore"):
        is_return = (x != 0) | (y != 0) | (z != 0)
        for axis in (x, y, z):
            is_return &= np.abs(axis) < FARTHEST
    whole = records.view(f"V{records.itemsize}")  # NumPy picks these far faster than records
    cloud = schema.cloud(whole[is_return].view(records.dtype), schema.fields)
    fields = dict(cloud.fields)
    for name in _PACKED:
        is_packed = name in fields and (fields[name].ndim, fields[name].itemsize) == (1, 4)
        if is_packed and "red" not in fields:
            packed = fields.pop(name).view(np.uint32)
            fields |= {c: (packed >> SHIFTS[c]).astype(np.uint8) for c in _CHANNELS}
    return PointCloud(cloud.xyz, fields)


def cloud_message(header: Any, cloud: PointCloud, colours: np.ndarray | None = None) -> Any:
    """A message with every numeric field. `rgb` has the N x 3 `colours`, or the cloud's own."""
    is_near = np.abs(cloud.xyz[np.isfinite(cloud.xyz)]).max(initial=0) < _FARTHEST_FLOAT32
    columns = dict(zip("xyz", cloud.xyz.T.astype("f4" if is_near else "f8"), strict=True))
    fields = {name: v for name, v in cloud.fields.items() if v.dtype.kind in "biuf"}
    if colours is None and all(c in fields and fields[c].dtype == np.uint8 for c in _CHANNELS):
        colours = np.column_stack([fields.pop(channel) for channel in _CHANNELS])
    if colours is not None:
        packed = np.zeros(len(cloud), np.uint32)
        for channel, values in zip(_CHANNELS, colours.T, strict=True):
            packed |= values.astype(np.uint32) << SHIFTS[channel]
        columns["rgb"] = packed.view(np.float32)  # as PCL has it
    for name, values in fields.items():
        other = np.uint8 if values.dtype == bool else np.float64
        columns.setdefault(name, values if values.dtype in _WRITTEN else values.astype(other))
    layout = [(name, v.dtype.newbyteorder("<"), v.shape[1:]) for name, v in columns.items()]
    records = np.zeros(len(cloud), np.dtype(layout, align=True))
    described, offsets = [], dict(records.dtype.fields or {})
    for name, values in columns.items():
        records[name] = values
        offset, count = offsets[name][1], int(np.prod(values.shape[1:]))
        described.append(new("sensor_msgs/PointField", name, offset, _WRITTEN[values.dtype], count))
    return new(
        POINTS,
        header,
        height=1,
        width=len(cloud),
        fields=described,
        is_bigendian=False,
        point_step=records.itemsize,
        row_step=records.nbytes,
        data=records.view(np.uint8),
        is_dense=bool(np.isfinite(cloud.xyz).all()),
    )
