"""A strict stand-in for the parts of CuPy that we use, over the emulator.

Its arrays are not NumPy arrays and never convert to them. Fresh memory holds rubbish, between
guards that each launch checks. `history` records launches, copies and waits. There are two devices.
A stream that is capturing records work, with its arguments frozen, instead of doing it.
"""

import ctypes
import functools
import operator
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from tests.cuda import emulator

DEVICES = 2
GUARD, RUBBISH = 256, 0x7B

history = []  # (what, detail): "launch", "array" (an operation), "alloc", "upload", "event", "wait"
_capturing = set()
_streams = weakref.WeakValueDictionary()  # by address


class _Current(threading.local):
    def __init__(self):
        self.device = 0
        self.devices = []
        self.streams = [Stream.null] * DEVICES
        self.entered = [[Stream.null] for _ in range(DEVICES)]


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else int(device)

    def __enter__(self):
        assert self.id < DEVICES
        _current.devices.append(_current.device)
        _current.device = self.id
        return self

    def __exit__(self, *error):
        _current.device = _current.devices.pop()

    def synchronize(self):
        _wait("device")


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (id(self), _current.device)
        _streams[self.ptr] = self

    @classmethod
    def from_external(cls, foreign):
        version, address = foreign.__cuda_stream__()
        assert version == 0
        return _streams[address]

    def use(self):
        if self.device_id not in (-1, _current.device):
            raise RuntimeError("the stream's device does not match with the current device")
        _current.streams[_current.device] = self
        return self

    def __enter__(self):
        _current.entered[_current.device].append(self)
        return self.use()

    def __exit__(self, *error):
        """As in CuPy, this goes back to the enclosing `with`, whatever `use` chose since."""
        _current.entered[_current.device].pop()
        _current.entered[_current.device][-1].use()

    def synchronize(self):
        _wait("stream")

    def record(self):
        assert self.device_id in (-1, _current.device)  # the event is made on the current one
        history.append(("event", self.ptr))
        return SimpleNamespace(done=True)

    def is_capturing(self):
        return self in _capturing

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default stream")
        self._work = []
        _capturing.add(self)

    def end_capture(self):
        _capturing.remove(self)
        work = self._work
        return SimpleNamespace(launch=lambda stream=None: [action() for action in work])


Stream.null = Stream(null=True)
_current = _Current()


def get_current_stream(device_id=-1):
    return _current.streams[_current.device if device_id < 0 else device_id]


def _set_device(index):
    assert index < DEVICES
    _current.device = index


def _wait(detail):
    if _capturing:
        raise RuntimeError("a stream is capturing, so the host cannot wait for the device")
    history.append(("wait", detail))


def _queue(action):
    stream = get_current_stream()
    if stream.is_capturing():
        stream._work.append(action)
    else:
        action()


def _allocate(shape, dtype, order="C"):
    dtype = np.dtype(dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    block = np.full(size + 3 * GUARD, RUBBISH, np.uint8)
    start = GUARD + -block.ctypes.data % GUARD
    memory = _Memory(_current.device, block[start - GUARD : start], block[start + size :])
    history.append(("alloc", size))
    return _wrap(block[start : start + size].view(dtype).reshape(shape, order=order), memory)


class _Memory:
    def __init__(self, device_id, *guards):
        self.device_id, self.guards = device_id, guards

    def intact(self):
        return not any(guard.tobytes().strip(bytes([RUBBISH])) for guard in self.guards)


class UnownedMemory(_Memory):
    def __init__(self, ptr, size, owner, device_id):
        super().__init__(device_id)
        self.ptr, self.size, self.owner = ptr, size, owner


def _wrap(host, memory, viewed=None):
    array = object.__new__(ndarray)
    array._host, array._memory = host, memory
    array.base = viewed if viewed is None or viewed.base is None else viewed.base
    array.data = SimpleNamespace(ptr=host.ctypes.data, device_id=memory.device_id, mem=memory)
    return array


def _unwrap(value, inputs, indexing=False):
    if isinstance(value, ndarray):
        if value._memory.device_id != _current.device:
            raise ValueError("the array is not on the current device")
        inputs.append(value)
        return value._host
    if isinstance(value, np.ndarray) and not indexing:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(_unwrap(item, inputs, indexing) for item in value)
    return value


def _compute(function, *arguments, **options):
    """Runs a NumPy function that writes none of its inputs, as device work."""
    inputs = []
    arguments = _unwrap(arguments, inputs)
    options = {name: _unwrap(value, inputs) for name, value in options.items()}
    run = np.errstate(all="ignore")(lambda: np.asarray(function(*arguments, **options)))
    result = run()
    output = _allocate(result.shape, result.dtype, "F" if result.flags.fnc else "C")
    history.append(("array", getattr(function, "__name__", "")))
    captured = get_current_stream().is_capturing()
    _queue(lambda: np.copyto(output._host, run() if captured else result))
    return output


def _update(function, target, *arguments):
    arguments = _unwrap((target, *arguments), [])
    history.append(("array", function.__name__))
    _queue(np.errstate(all="ignore")(lambda: function(*arguments)))
    return target


def _view_or_copy(function, array, *arguments, **options):
    result = function(array._host, *arguments, **options)
    if result.size == 0 or np.may_share_memory(result, array._host):
        return _wrap(result, array._memory, array)
    return _compute(function, array, *arguments, **options)


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        if memptr is None:
            vars(self).update(vars(_allocate(shape, dtype)))
            return
        memory = memptr.mem
        buffer = (ctypes.c_char * memory.size).from_address(memory.ptr)
        host = np.ndarray(shape, dtype, buffer, memptr.ptr - memory.ptr, strides)
        vars(self).update(vars(_wrap(host, memory)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __reduce__(self):
        return array, (self.get(),)

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __repr__(self):
        return repr(self.get())

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __dlpack_device__(self):
        return 2, self._memory.device_id

    @property
    def __cuda_array_interface__(self):
        return {**self._host.__array_interface__, "data": (self.data.ptr, False), "version": 3}

    @property
    def device(self):
        return Device(self._memory.device_id)

    @property
    def flags(self):
        c, f = self._host.flags.c_contiguous, self._host.flags.f_contiguous
        return SimpleNamespace(c_contiguous=c, f_contiguous=f, forc=c or f, fnc=f and not c)

    @property
    def T(self):
        return self.transpose()

    def get(self):
        _wait("download")
        return self._host.copy()

    def set(self, host):
        assert isinstance(host, np.ndarray) and self.flags.forc
        assert (host.dtype, host.shape) == (self.dtype, self.shape)
        _upload()
        self._host[...] = host

    def astype(self, dtype, order="K", copy=True):
        if not copy and self._host.astype(dtype, order, copy=False) is self._host:
            return self
        return _compute(np.ndarray.astype, self, dtype, order)

    def fill(self, value):
        _update(np.ndarray.fill, self, value)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(item, ndarray | np.ndarray | list) for item in index):
            index = index if any(item is ... for item in index) else (*index, ...)
            return _wrap(self._host[index], self._memory, self)
        if any(getattr(item, "dtype", None) == np.bool_ for item in index):
            _wait("mask")
        index = _unwrap(index, [], indexing=True)
        return _compute(lambda host: host[index], self)

    def __setitem__(self, index, value):
        index = _unwrap(index, [], indexing=True)
        _update(lambda host, value: host.__setitem__(index, value), self, value)


def _method(kind, function):
    return lambda self, *arguments, **options: kind(function, self, *arguments, **options)


def _read(function, array):
    return function(array.get())


def _reflected(function, array, other):
    return _compute(function, other, array)


for _name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_host.{_name}")))
for _name in "add sub mul truediv floordiv mod pow and or xor matmul lshift rshift".split():  # noqa: SIM905
    setattr(ndarray, f"__{_name}__", _method(_compute, getattr(operator, f"__{_name}__")))
    setattr(ndarray, f"__r{_name}__", _method(_reflected, getattr(operator, f"__{_name}__")))
    setattr(ndarray, f"__i{_name}__", _method(_update, getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", _method(_compute, getattr(operator, _name)))
for _name in ("copy", "sum", "mean", "max", "min", "argmax", "all", "any", "cumsum"):
    setattr(ndarray, _name, _method(_compute, getattr(np.ndarray, _name)))
for _name in ("reshape", "ravel", "view", "transpose", "squeeze", "swapaxes"):
    setattr(ndarray, _name, _method(_view_or_copy, getattr(np.ndarray, _name)))
for _name in ("__float__", "__int__", "__bool__", "item", "tolist"):
    setattr(ndarray, _name, _method(_read, getattr(np.ndarray, _name)))

# Each name is CuPy's too, with NumPy's meaning; a test checks the first claim.
COMPUTED = """zeros ones full zeros_like ones_like full_like arange where stack concatenate argsort
sort cumsum take_along_axis isfinite isnan abs sqrt exp log maximum minimum diff roll
hypot""".split()  # noqa: SIM905
VIEWED = ["moveaxis", "broadcast_to", "ravel", "reshape"]
globals().update({name: functools.partial(_compute, getattr(np, name)) for name in COMPUTED})
globals().update({name: functools.partial(_view_or_copy, getattr(np, name)) for name in VIEWED})
float16, float32, float64, int32, int64 = np.float16, np.float32, np.float64, np.int32, np.int64
uint8, uint16, uint32, uint64, bool_ = np.uint8, np.uint16, np.uint32, np.uint64, np.bool_


def empty(shape, dtype=float, order="C"):
    return _allocate(shape, dtype, order)


def empty_like(array, dtype=None):
    return _allocate(array.shape, dtype or array.dtype, "F" if array.flags.fnc else "C")


def copyto(target, source):
    _update(np.copyto, target, source)


def _upload():
    if get_current_stream().is_capturing():
        raise RuntimeError("the current stream is capturing, so H2D transfers are disallowed")
    history.append(("upload", None))


def _foreign(owner, interface, device_id):
    host = np.asarray(SimpleNamespace(__array_interface__=interface))
    return _wrap(host, UnownedMemory(interface["data"][0], host.nbytes, owner, device_id))


def asarray(value, dtype=None, order=None):
    if not isinstance(value, ndarray) and hasattr(value, "__cuda_array_interface__"):
        value = _foreign(value, value.__cuda_array_interface__, 0)
    if isinstance(value, ndarray) and value.data.device_id == _current.device:
        return value.astype(dtype or value.dtype, order or "K", copy=False)
    host = np.asarray(value._host if isinstance(value, ndarray) else value, dtype, order)
    _upload()
    result = _allocate(host.shape, host.dtype, "F" if host.flags.fnc else "C")
    result._host[...] = host
    return result


def array(value, dtype=None):
    return asarray(value, dtype).copy("K")


def ascontiguousarray(value, dtype=None):
    assert isinstance(value, ndarray)
    return asarray(value if value.ndim else value[None], dtype, "C")


def asnumpy(value):
    return value.get() if isinstance(value, ndarray) else np.asarray(value)


def from_dlpack(producer):
    """Here a producer's `__dlpack__` returns the array itself in place of a capsule."""
    exported = producer.__dlpack__(stream=get_current_stream().ptr or 1)
    return _foreign(producer, exported.__cuda_array_interface__, producer.__dlpack_device__()[1])


def _by_value(argument):
    """CuPy's rules: a Python float is a double and an int is 64 bits, whatever is declared."""
    if isinstance(argument, ndarray):
        return "p", bytes(ctypes.c_void_p(argument.data.ptr))
    value = np.asarray(argument)
    if value.size != 1 or value.dtype.kind not in "biufV":
        raise TypeError(f"Unsupported kernel argument {argument!r}")
    address = (argument if isinstance(argument, np.ndarray) else value).__array_interface__["data"]
    kind = value.dtype.kind.translate(str.maketrans("bu", "ii"))
    return kind, ctypes.string_at(address[0], value.nbytes)


class RawKernel:
    def __init__(self, code, name, options=()):
        assert isinstance(options, tuple)
        self._code, self._name = code, name

    @property
    def kernel(self):
        return _Function(self._name, emulator.Kernel(self._code, self._name))


class _Function:
    """A kernel that is loaded on one device."""

    def __init__(self, name, kernel):
        self.name, self._kernel, self._device = name, kernel, _current.device

    def __call__(self, grid, block, args):
        ((blocks,), (threads,)) = grid, block
        if self._device != _current.device:
            raise emulator.KernelFault(f"{self.name} was loaded on another device")
        arrays = [argument for argument in args if isinstance(argument, ndarray)]
        if any(array.data.device_id != _current.device for array in arrays):
            raise emulator.KernelFault(f"{self.name} was given an array on another device")
        frozen = [_by_value(argument) for argument in args]
        history.append(("launch", (self.name, _current.device, get_current_stream().ptr)))

        def run():
            self._kernel.run(max(blocks, 1), threads, frozen)
            if not all(array._memory.intact() for array in arrays):
                raise emulator.KernelFault(f"{self.name} wrote outside an array")

        _queue(run)


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    MemoryPointer=lambda mem, offset: SimpleNamespace(mem=mem, ptr=mem.ptr + offset),
    get_current_stream=get_current_stream,
    runtime=SimpleNamespace(
        getDevice=lambda: _current.device, setDevice=_set_device, getDeviceCount=lambda: DEVICES
    ),
)
