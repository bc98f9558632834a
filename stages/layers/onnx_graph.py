"""Builds an ONNX Runtime session node by node, for its kernels on rounded weights. Nothing is exported or compiled."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnxruntime
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from ..errors import SetupError
from .rounding import GROUP, rotation, round_to_int4, round_to_int8

CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64

_FOLDER_PREFIX = "omni-rounded-"
# A session keeps its scales mapped, and a mapped file holds all of its room. So the levels have a file of their own.
_LEVELS, _SCALES = "weights", "scales"
_ALIGNMENT = 1 << 16
_INT8_ACTIVATIONS = 4  # each row of the input is rounded too, in the weights' groups

Inputs = Mapping[str, tuple[int, Sequence[int | str]]]  # by name: the type and the shape


class OnnxGraph:
    """Rounded weights go to files as they are made. ONNX Runtime packs them from there, one at a time."""

    def __init__(self, levels: BinaryIO, scales: BinaryIO) -> None:
        self._levels, self._scales, self._names = levels, scales, (f"v{index}" for index in itertools.count())
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def node(self, kind: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        """Returns the name of its output."""
        name = name or next(self._names)
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def nodes(self, kind: str, *inputs: str, outputs: Sequence[str | None], **attributes: Any) -> list[str]:
        """A node with several outputs. None makes up a name, and an empty name leaves that output out."""
        names = [next(self._names) if name is None else name for name in outputs]
        self._nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def constant(self, value: Tensor | Sequence[int] | int, integer: type[np.integer] = np.int64) -> str:
        array = value.float().numpy() if isinstance(value, Tensor) else np.array(value, integer)
        self._constants.append(numpy_helper.from_array(array, next(self._names)))
        return self._constants[-1].name

    def reshape(self, x: str, *shape: int) -> str:
        """0 keeps an axis as it is."""
        return self.node("Reshape", x, self.constant(shape))

    def split(self, x: str, *sizes: int) -> list[str]:
        return self.nodes("Split", x, self.constant(sizes), outputs=[None] * len(sizes), axis=-1)

    def linear(self, x: str, weight: Tensor, bias: Tensor | None, bits: int) -> str:
        """`x` has three axes. Each of its rows is rounded to 8 bits by itself, so no scale spans two requests."""
        product = self._int8_product(x, weight) if bits == 8 else self._int4_product(x, weight)
        return product if bias is None else self.node("Add", product, self.constant(bias))

    def _int8_product(self, x: str, weight: Tensor) -> str:
        """With no groups, it is one product of integers. For many rows, that takes under half the time."""
        rounded, (left, right) = round_to_int8(weight), rotation(weight.shape[1])
        folded = self.node("MatMul", self.reshape(x, 0, 0, len(left), len(right)), self.constant(right))
        rotated = self.reshape(self.node("MatMul", self.constant(left), folded), 0, 0, -1)
        largest = self.node("ReduceMax", self.node("Abs", rotated), self.constant([-1]))
        step, zero = self.constant(torch.tensor(1 / 127)), self.constant(128, np.uint8)
        levels = self.node("QuantizeLinear", self.node("Div", rotated, largest), step, zero)
        matrix, scales = self._stored(rounded.levels, self._levels), self._stored(rounded.scales, self._scales)
        product = self.node("MatMulIntegerToFloat", levels, matrix, step, scales, zero, domain=CONTRIB)
        return self.node("Mul", product, largest)

    def _int4_product(self, x: str, weight: Tensor) -> str:
        levels, scales = round_to_int4(weight)
        inputs = self._stored(levels, self._levels), self._stored(scales, self._scales)
        shape: dict[str, Any] = {"N": weight.shape[0], "K": weight.shape[1], "bits": 4, "block_size": GROUP}
        return self.node("MatMulNBits", x, *inputs, domain=CONTRIB, accuracy_level=_INT8_ACTIVATIONS, **shape)

    def switch(self, index: str, cases: Sequence[Callable[[], str]], first: int = 0) -> str:
        """Runs only the case that the scalar `index` names. Each case adds its nodes, and returns its output."""
        if len(cases) == 1:
            return cases[0]()
        half = len(cases) // 2
        lower = self._branch(lambda: self.switch(index, cases[:half], first))
        upper = self._branch(lambda: self.switch(index, cases[half:], first + half))
        is_lower = self.node("Less", index, self.constant(first + half))
        return self.node("If", is_lower, then_branch=lower, else_branch=upper)

    def session(self, inputs: Inputs, outputs: Sequence[str]) -> onnxruntime.InferenceSession:
        """It runs on as many threads as torch has now."""
        self._levels.flush()
        self._scales.flush()
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(CONTRIB, 1)]
        model = helper.make_model(self._graph(inputs, outputs), ir_version=11, opset_imports=opsets)
        path = Path(self._levels.name).with_name("model.onnx")
        path.write_bytes(model.SerializeToString())
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # it is fused already
        options.enable_mem_pattern = False  # it would keep a plan for each length of history
        # Threads spin between the nodes of a run, and not after it, when another session or stage needs the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        _trim_heap()
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def _graph(self, inputs: Inputs, outputs: Sequence[str]) -> GraphProto:
        given = [helper.make_tensor_value_info(name, kind, shape) for name, (kind, shape) in inputs.items()]
        made = [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]
        return helper.make_graph(self._nodes, next(self._names), given, made, self._constants)

    def _branch(self, build: Callable[[], str]) -> GraphProto:
        outer, self._nodes, self._constants = (self._nodes, self._constants), [], []
        branch = self._graph({}, [build()])
        self._nodes, self._constants = outer
        return branch

    def _stored(self, tensor: Tensor, file: BinaryIO) -> str:
        array = tensor.contiguous().numpy()
        offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        file.write(array.data)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        stored = TensorProto(name=next(self._names), dims=array.shape, data_type=kind)
        stored.data_location = TensorProto.EXTERNAL
        for key, value in {"location": Path(file.name).name, "offset": offset, "length": array.nbytes}.items():
            stored.external_data.add(key=key, value=str(value))
        self._constants.append(stored)
        return stored.name


def _trim_heap() -> None:
    """Rounding leaves holes in the heap, some 250 MB for a 0.6B model. glibc keeps their pages unless it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def building() -> Iterator[OnnxGraph]:
    """Make the session within this. The graph's files are then removed."""
    _remove_abandoned()
    try:
        with (
            tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX) as name,
            _locked(Path(name)),
            (Path(name) / _LEVELS).open("wb") as levels,
            (Path(name) / _SCALES).open("wb") as scales,
        ):
            yield OnnxGraph(levels, scales)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise SetupError(
            f"`quantization` needs room for the rounded weights in {tempfile.gettempdir()} ({error}). Set TMPDIR."
        ) from None


@contextlib.contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned() -> None:
    """The folders of stages that were killed while they loaded. A live one is locked before it holds a file."""
    for file in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*/{_LEVELS}"):
        with contextlib.suppress(OSError), _locked(file.parent, fcntl.LOCK_NB):
            shutil.rmtree(file.parent)


def rounded_linear(weight: Tensor, bias: Tensor | None, bits: int) -> Callable[[Tensor], Tensor]:
    """One linear layer, as a session of its own."""
    outputs, inputs = weight.shape
    with building() as graph:
        session = graph.session({"x": (FLOAT, [1, "rows", inputs])}, [graph.linear("x", weight, bias, bits)])

    def multiply(x: Tensor) -> Tensor:
        (y,) = session.run(None, {"x": x.reshape(1, -1, inputs).numpy()})
        return torch.from_numpy(y).view(*x.shape[:-1], outputs)

    return multiply
