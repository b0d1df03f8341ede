"""Many arrays as one."""

from typing import Any

from fastslope._core.devices import Array
from fastslope._fused.layout import Layout, aligned_zeros, as_bits, float_view
from fastslope._fused.nest import Structure


def flatten(arrays: Any) -> tuple[Array, Any]:
    """Copies a nest of arrays into one aligned buffer, end to end in C order.

    Returns the buffer, and views of it in the old shapes, held as `arrays` were.

    >>> import numpy as np
    >>> flat, views = flatten({"w": np.ones((2, 2)), "b": np.zeros(1)})
    >>> views["b"][0] = 5
    >>> flat
    array([1., 1., 1., 1., 5.])
    """
    structure, items = Structure.of("arrays", arrays, order=list)
    _, slots, device = Layout.of("arrays", structure, items)
    for index, slot in enumerate(slots):
        if slot.dtype != slots[0].dtype:
            raise TypeError(
                f"{structure.label('arrays', index)} is {slot.dtype}, "
                f"but {structure.label('arrays', 0)} is {slots[0].dtype}"
            )
    sources = [float_view("arrays", item)[0] for item in items]
    dtype, views, start = sources[0].dtype, [], 0
    with device.active(items[0]):
        flat = aligned_zeros(device, sum(slot.size for slot in slots) * dtype.itemsize).view(dtype)
        for source in sources:
            views.append(flat[start : start + source.size].reshape(source.shape))
            as_bits(views[-1])[...] = as_bits(source)
            start += source.size
    return flat, structure.pack(views)
