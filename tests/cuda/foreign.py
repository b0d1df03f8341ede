"""Arrays of a library that we know nothing about, over a CuPy array's memory."""

from types import SimpleNamespace

from tests.cuda import fake_cupy


class Exporter:
    """Offers only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        emulated = isinstance(self.array, fake_cupy.ndarray)
        return self.array if emulated else self.array.__dlpack__(**options)


def interface_only(array, read_only=False):
    interface = {**array.__cuda_array_interface__, "data": (array.data.ptr, read_only)}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)
