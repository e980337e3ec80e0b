"""From a JAX function of a batch of images to an ONNX graph, one primitive at a time.

No converter serves: jax2onnx pins an Orbax that rn50 cannot use. Whatever does not depend on the
images is computed here, and stored.
"""

import json
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from onnx import GraphProto, TensorProto, checker, helper, numpy_helper, shape_inference

from rn50.version import VERSION

OPSET = 18
_IR_VERSION = 8  # The oldest that has the opset, so that older runtimes load the file.
INPUT, OUTPUT = "images", "logits"

_BATCH = 104_729  # It is traced with this prime, so a multiple of it is an axis of the batch.
_NCHW = [0, 3, 1, 2]
_ELEMENTWISE = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "max", "min", "pow")},
    **{name: name.capitalize() for name in ("abs", "neg", "exp", "log", "sqrt", "erf", "tanh")},
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    "logistic": "Sigmoid",
    "stop_gradient": "Identity",
    "copy": "Identity",
}
_COMPOSED: dict[str, Callable[..., Any]] = {  # From other primitives.
    "rsqrt": lambda x, **_: 1 / jax.lax.sqrt(x),
    "square": lambda x: x * x,
    "integer_pow": lambda x, y: math.prod([x] * y) if y > 0 else 1 / math.prod([x] * -y),
    "erfc": lambda x: 1 - jax.lax.erf(x),
}


class UnsupportedError(Exception):
    """The function uses an operation that has no translation. The message is its name."""


class _Value(NamedTuple):
    """A tensor of the graph. `shape` is as JAX has it, even where it is stored channels first."""

    name: str
    shape: tuple[int, ...]
    is_nchw: bool = False


_Operand = _Value | np.ndarray


def serialized(
    function: Callable[[jax.Array], jax.Array], size: int, name: str, about: dict[str, Any]
) -> bytes:
    """An ONNX file of `translated`, which ONNX's checker has passed. `about` is its metadata."""
    model = helper.make_model(
        translated(function, size, name),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="rn50",
        producer_version=VERSION,
    )
    helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    content = bytes(model.SerializeToString())
    try:
        checker.check_model(content, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise UnsupportedError(f"an operation in a form that ONNX rejects ({reason})") from error
    return content


def translated(function: Callable[[jax.Array], jax.Array], size: int, name: str) -> GraphProto:
    """The graph of a function of float32 NHWC images. Its own input is NCHW, of any batch size."""
    shape = _BATCH, size, size, 3
    program = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, np.float32))
    graph = _Graph()
    (logits,) = graph.run(program, [_Value(INPUT, shape, is_nchw=True)])
    graph.nodes.append(helper.make_node("Identity", [graph.name_of(logits)], [OUTPUT]))
    ends: Any = (INPUT, ["batch", 3, size, size]), (OUTPUT, ["batch", logits.shape[1]])
    first, last = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, dims)] for n, dims in ends)
    return helper.make_graph(graph.nodes, name, first, last, graph.constants)


class _Graph:
    """The nodes and the constants so far."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[TensorProto] = []

    def run(self, program: Any, arguments: Sequence[_Operand]) -> list[_Operand]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        given = [*map(np.asarray, constants), *arguments]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> _Operand:
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def name_of(self, operand: _Operand, as_nchw: bool = False) -> str:
        """The name of that tensor, in that order of axes."""
        if not isinstance(operand, _Value):
            array = operand.transpose(_NCHW) if as_nchw and operand.ndim == 4 else operand
            array = array.astype(_widened(array.dtype), copy=False)
            self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
            return str(self.constants[-1].name)
        if operand.is_nchw == as_nchw or len(operand.shape) != 4:
            return operand.name
        return self.node("Transpose", operand.name, perm=_NCHW if as_nchw else [0, 2, 3, 1])

    def _apply(self, equation: Any, operands: list[_Operand]) -> list[_Operand]:
        name, parameters = equation.primitive.name, equation.params
        inner = parameters.get("jaxpr") or parameters.get("call_jaxpr")
        if inner and name in ("jit", "pjit", "remat2", "custom_jvp_call", "custom_vjp_call"):
            return self.run(inner, operands)
        shapes = [variable.aval.shape for variable in equation.outvars]
        if all(0 in shape for shape in shapes):
            return [np.zeros(v.aval.shape, v.aval.dtype) for v in equation.outvars]
        has_batch = any(side % _BATCH == 0 for shape in shapes for side in shape)
        if not has_batch and not any(isinstance(operand, _Value) for operand in operands):
            found = equation.primitive.bind(*operands, **parameters)
            return list(map(np.asarray, found if equation.primitive.multiple_results else [found]))
        if name in _COMPOSED:
            composed = jax.make_jaxpr(lambda x: _COMPOSED[name](x, **parameters))
            return self.run(composed(equation.invars[0].aval), operands)
        if name not in _ELEMENTWISE and name not in _RULES:
            raise UnsupportedError(name)
        is_nchw = any(isinstance(operand, _Value) and operand.is_nchw for operand in operands)
        use = _Use(self, name, operands, parameters, shapes[0], is_nchw)
        return [_RULES.get(name, _elementwise)(use)]

    def node(self, kind: str, *inputs: str | Sequence[int], **attributes: Any) -> str:
        """Adds a node, and returns its output's name. Lists of integers become constants."""
        names = [i if isinstance(i, str) else self.name_of(np.array(i, np.int64)) for i in inputs]
        output = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output


class _Use(NamedTuple):
    """One use of a primitive. Activations stay channels first wherever it can take them so."""

    graph: _Graph
    name: str
    operands: list[_Operand]
    parameters: dict[str, Any]
    shape: tuple[int, ...]  # Of its result.
    is_nchw: bool

    def inputs(self, as_nchw: bool) -> list[str]:
        return [self.graph.name_of(operand, as_nchw) for operand in self.operands]

    def axes(self, axes: Sequence[int]) -> list[int]:
        """Those axes of an operand, as it is stored."""
        return [_NCHW.index(axis) if self.is_nchw else int(axis) for axis in axes]

    def result(self, is_nchw: bool, kind: str, *inputs: Any, **attributes: Any) -> _Value:
        return _Value(self.graph.node(kind, *inputs, **attributes), self.shape, is_nchw)

    def require(self, holds: object) -> None:
        if not holds:
            raise UnsupportedError(f"a form of {self.name}")


def _elementwise(use: _Use) -> _Value:
    """Relu, and a norm as sums and products, are the forms that runtimes fuse into a Conv."""
    kind, (first, *others) = _ELEMENTWISE[use.name], use.operands
    if others and not isinstance(constant := others[0], _Value):
        if kind == "Max" and not constant.ndim and not constant:
            kind, others = "Relu", []
        elif kind == "Sub":
            kind, others = "Add", [np.asarray(-constant)]
    use = use._replace(operands=[first, *others])
    return use.result(use.is_nchw, kind, *use.inputs(use.is_nchw))


def _select(use: _Use) -> _Value:
    use.require(len(use.operands) == 3)
    which, if_not, if_so = use.inputs(use.is_nchw)
    return use.result(use.is_nchw, "Where", which, if_so, if_not)


def _cast(use: _Use) -> _Value:
    kind = helper.np_dtype_to_tensor_dtype(_widened(use.parameters["new_dtype"]))
    return use.result(use.is_nchw, "Cast", *use.inputs(use.is_nchw), to=kind)


def _convolution(use: _Use) -> _Value:
    (images, kernel), given = use.operands, use.parameters
    numbers = given["dimension_numbers"]
    use.require(list(numbers.lhs_spec) == list(numbers.out_spec) == _NCHW)
    use.require(set(given["lhs_dilation"]) == {1} and given["batch_group_count"] == 1)
    use.require(min(_pads(given["padding"])) >= 0)
    if isinstance(kernel, _Value):
        raise UnsupportedError("a convolution whose kernel depends on the images")
    return use.result(
        True,
        "Conv",
        use.graph.name_of(images, as_nchw=True),
        use.graph.name_of(kernel.transpose(numbers.rhs_spec)),
        strides=given["window_strides"],
        pads=_pads(given["padding"]),
        dilations=given["rhs_dilation"],
        group=given["feature_group_count"],
    )


def _pool(use: _Use) -> _Value:
    given, window = use.parameters, use.parameters["window_dimensions"]
    use.require(len(window) == 4)
    for axis in (0, 3):  # ONNX pools over neither the batch nor the channels.
        use.require(window[axis] == given["window_strides"][axis] == 1)
        use.require(not any(given["padding"][axis]))
    # ONNX Runtime refuses a window that could hold nothing but padding.
    use.require(all(0 <= pad < window[axis] for axis in (1, 2) for pad in given["padding"][axis]))
    use.require({*given["base_dilation"], *given["window_dilation"]} == {1})
    form = {"kernel_shape": window[1:3], "strides": given["window_strides"][1:3]}
    form["pads"] = _pads(given["padding"][1:3])
    if use.name == "reduce_window_max":
        return use.result(True, "MaxPool", *use.inputs(True), **form)
    mean = use.graph.node("AveragePool", *use.inputs(True), count_include_pad=1, **form)
    return use.result(True, "Mul", mean, use.graph.name_of(np.array(math.prod(window), np.float32)))


def _reduction(use: _Use) -> _Value:
    use.require(axes := use.parameters["axes"])  # To ONNX, no axes would mean all of them.
    use = use._replace(is_nchw=use.is_nchw and {1, 2} <= set(axes))  # The rest keep their order.
    kind = "Reduce" + use.name.removeprefix("reduce_").capitalize()
    return use.result(False, kind, *use.inputs(use.is_nchw), use.axes(axes), keepdims=0)


def _product(use: _Use) -> _Value:
    (summed, batched), (left, right) = use.parameters["dimension_numbers"], use.operands
    if len(right.shape) == 2 and not batched[0] and summed == ((len(left.shape) - 1,), (0,)):
        return use.result(False, "MatMul", *use.inputs(False))
    ours = string.ascii_lowercase[: len(left.shape)]
    shared = dict(zip((*summed[1], *batched[1]), (*summed[0], *batched[0]), strict=True))
    own = string.ascii_lowercase[len(ours) :]
    theirs = "".join(ours[shared[n]] if n in shared else own[n] for n in range(len(right.shape)))
    free = [letter for letter in ours + theirs if (letter in ours) != (letter in theirs)]
    result = "".join([*(ours[axis] for axis in batched[0]), *free])
    return use.result(False, "Einsum", *use.inputs(False), equation=f"{ours},{theirs}->{result}")


def _reshape(use: _Use) -> _Value:
    use.require(use.parameters.get("dimensions") is None or use.name == "squeeze")
    return use.result(False, "Reshape", use.inputs(False)[0], _free(use.shape))


def _broadcast(use: _Use) -> _Value:
    graph, sides = use.graph, [1] * len(use.shape)
    for axis, side in zip(
        use.parameters["broadcast_dimensions"], use.operands[0].shape, strict=True
    ):
        sides[axis] = side
    placed = graph.node("Reshape", use.inputs(False)[0], _free(sides))
    if tuple(sides) == use.shape:
        return _Value(placed, use.shape)
    batch = graph.node("Shape", INPUT, end=1)
    parts = ([n] if n % _BATCH else graph.node("Mul", batch, [n // _BATCH]) for n in use.shape)
    return use.result(False, "Expand", placed, graph.node("Concat", *parts, axis=0))


def _transpose(use: _Use) -> _Value:
    return use.result(False, "Transpose", *use.inputs(False), perm=use.parameters["permutation"])


def _concatenate(use: _Use) -> _Value:
    use = use._replace(operands=[operand for operand in use.operands if 0 not in operand.shape])
    (axis,) = use.axes([use.parameters["dimension"]])
    return use.result(use.is_nchw, "Concat", *use.inputs(use.is_nchw), axis=axis)


def _pad(use: _Use) -> _Value:
    sides = use.parameters["padding_config"]
    use.require(not any(between for _, _, between in sides))
    images, value = use.inputs(use.is_nchw)
    return use.result(use.is_nchw, "Pad", images, _pads(sides), value, use.axes(range(len(sides))))


def _slice(use: _Use) -> _Value:
    given, axes = use.parameters, use.axes(range(len(use.shape)))
    ends = [2**62 if end and end % _BATCH == 0 else end for end in given["limit_indices"]]
    bounds = given["start_indices"], ends, axes, given["strides"] or [1] * len(axes)
    return use.result(use.is_nchw, "Slice", *use.inputs(use.is_nchw), *bounds)


def _widened(dtype: np.dtype) -> np.dtype:
    """ONNX Runtime has few operations in half precision on a CPU."""
    return np.dtype(np.float32 if jax.dtypes.issubdtype(dtype, np.floating) else dtype)


def _pads(sides: Sequence[Sequence[int]]) -> list[int]:
    return [int(side[end]) for end in (0, 1) for side in sides]


def _free(shape: Sequence[int]) -> list[int]:
    return [side if side % _BATCH else -1 for side in shape]


_RULES: dict[str, Callable[[_Use], _Value]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "convert_element_type": _cast,
    "dot_general": _product,
    "pad": _pad,
    "select_n": _select,
    "slice": _slice,
    "transpose": _transpose,
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum"), _reduction),
    **dict.fromkeys(("reduce_window_max", "reduce_window_sum"), _pool),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
}
