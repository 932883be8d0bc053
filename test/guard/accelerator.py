"""A simulated accelerator, for a machine without one.

It is torch's spare device type, PrivateUse1, with real values: each tensor keeps them in a host
tensor, on which the CPU's kernels run. As a GPU does, it refuses ``.numpy()`` and operations on
mixed devices. It records every read, that is, every time the host would have to wait for a value.

It has no autocast, streams, allocator or NCCL. Its operations draw on the host's random state, and
``GENERATOR`` stands for its own. Its type is not ``cuda``, so it does not run what is written for
that name alone.
:func:`install` cannot be undone, so call it in a process of its own, before any backward pass.
"""

import contextlib
import sys
from pathlib import Path

import torch

NAME = "simulated"
IS_POSSIBLE = hasattr(torch._C, "_acc")
"""Whether this torch lets a device type be written in Python."""

_TAKE_HOST_TENSORS = {
    "copy_",
    "index",
    "index_put_",
    "_index_put_impl_",
    "_ctc_loss",
    "_ctc_loss_backward",
}
"""Operations that CUDA, too, lets mix devices: for a copy, indices, or lengths."""

GENERATOR = torch.Generator()

_reads = []
_kernels = []
_hook_errors = []


def install():
    """Make ``NAME`` a device of this process."""

    def allocate(make):
        def kernel(*args, device=None, pin_memory=None, **options):
            return DeviceTensor(make(*args, **options).zero_())

        return kernel

    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_rng_state = lambda device: GENERATOR.get_state()
    getattr(torch, NAME).set_rng_state = lambda state, device: GENERATOR.set_state(state)
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(device=...) fills on the host first
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", allocate(torch.empty), "PrivateUse1")
    library.impl("empty_strided", allocate(torch.empty_strided), "PrivateUse1")
    _kernels.append(library)  # they last as long as this object


@contextlib.contextmanager
def reading():
    """Yields a list that ends up with the file and function of each read made within."""
    start, found = len(_reads), []
    yield found
    found += _reads[start:]


class DeviceTensor(torch.Tensor):
    """A tensor on the device. Every operation on it comes to ``__torch_dispatch__``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory):
        layout = (memory.shape, memory.stride(), memory.storage_offset())
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=memory.dtype, device=f"{NAME}:0")
        tensor.memory = memory
        return tensor

    @property
    def data(self):
        return DeviceTensor(self.memory)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.memory = other.memory

    def register_hook(self, hook):
        """On this device type, a Python error within the backward pass aborts the process. So a
        failing hook stops the pass with one of torch's own, and :meth:`backward` swaps it back."""

        def catching(gradient):
            try:
                return hook(gradient)
            except Exception as error:
                _hook_errors.append(error)
                return gradient[None]  # torch refuses the shape

        return super().register_hook(catching)

    def backward(self, *args, **options):
        try:
            super().backward(*args, **options)
        except RuntimeError:
            if _hook_errors:
                raise _hook_errors.pop() from None
            raise

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def __repr__(self):
        return f"{self.detach().cpu()} on {self.device}"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __reduce_ex__(self, protocol):
        """It is saved as a host tensor, which is what ``map_location="cpu"`` would load."""
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        name, options, given = op.overloadpacket.__name__, dict(kwargs or {}), {}

        def unwrap(tensor):
            on_device = isinstance(tensor, cls)
            if not on_device and tensor.dim() and name not in _TAKE_HOST_TENSORS:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
            memory = tensor.memory if on_device else tensor
            given[id(memory)] = tensor
            return memory

        def wrap(memory):
            if op._schema.is_mutable and id(memory) in given:
                return given[id(memory)]
            return memory if leaves else cls(memory)

        leaves = options.get("device") is not None and options["device"].type != NAME
        if "device" in options:
            options["device"] = torch.device("cpu")
        if _waits(op, args, leaves):
            _reads.append(_caller())
        options = {key: _map(unwrap, value) for key, value in options.items()}
        return _map(wrap, op(*_map(unwrap, args), **options))


def _waits(op, args, leaves):
    """Whether values go to the host, or decide the shape of the result."""
    name = op.overloadpacket.__name__
    if name == "_to_copy":
        return leaves
    if op._schema.is_mutable and torch.is_tensor(args[0]) and not isinstance(args[0], DeviceTensor):
        return True
    if name == "index":
        masks = (i.dtype == torch.bool for i in args[1] if isinstance(i, DeviceTensor))
        return any(masks) or not isinstance(args[0], DeviceTensor)
    by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name != "_ctc_loss" and not by_value.isdisjoint(op.tags)  # its lengths are the host's


def _map(change, value):
    if isinstance(value, (list, tuple)):
        return type(value)(_map(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"
