"""Float4, a Numba type that holds four float32 lanes in one SIMD register.

The inner loops read from scattered voxels, which compilers do not vectorize. Images and vector fields are therefore
stored as contiguous four-channel arrays of shape (X, Y, Z, 4), and compiled code processes one whole voxel for each
SSE or NEON instruction. A Float4 supports indexing, and +, - and * with another Float4 or a scalar.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from megamorph._utils.jit import jit_inline

# The type exists only in compiled code, so a type checker cannot see its operators.
type Float4 = Any

_INT32 = ir.IntType(32)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), 4)
_INT_VECTOR = ir.VectorType(_INT32, 4)

# An intrinsic is called without its first parameter, the typing context.
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


class _Float4Type(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Float4")


_FLOAT4 = _Float4Type()


@register_model(_Float4Type)
class _Float4Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOAT_VECTOR)  # type: ignore[no-untyped-call]


def _emit_vector(context: Any, builder: Any, values: Any, value_types: Any) -> Any:
    vector = ir.Constant(_FLOAT_VECTOR, ir.Undefined)
    for lane, (value, value_type) in enumerate(zip(values, value_types, strict=True)):
        vector = builder.insert_element(vector, context.cast(builder, value, value_type, types.float32), _INT32(lane))
    return vector


def _emit_voxel_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    voxel_type = ir.VectorType(context.get_data_type(signature.args[0].dtype), 4)
    return builder.gep(builder.bitcast(array.data, voxel_type.as_pointer()), [arguments[1]])


@_intrinsic
def make_float4(_: Any, x: Any, y: Any, z: Any, w: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_vector(context, builder, arguments, signature.args)

    return _FLOAT4(x, y, z, w), generate_code


@_intrinsic
def load_float4(_: Any, array: Any, index: Any) -> Any:
    """Read the four channels at a flat voxel `index` of a contiguous float32 or uint8 array, with no bounds check."""
    if array.layout != "C" or array.dtype not in (types.float32, types.uint8):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_emit_voxel_pointer(context, builder, signature, arguments), align=1)
        return value if array.dtype == types.float32 else builder.uitofp(value, _FLOAT_VECTOR)

    return _FLOAT4(array, types.intp), generate_code


@_intrinsic
def store_float4(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the four channels at a flat voxel `index` of a contiguous float32 array, with no bounds check."""
    if array.layout != "C" or array.dtype != types.float32:
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_voxel_pointer(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, _FLOAT4), generate_code


@_intrinsic
def _extract_lane(_: Any, value: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float32(_FLOAT4, types.intp), generate_code


def _select_getitem(value: Any, index: Any) -> Any:
    return (lambda value, index: _extract_lane(value, index)) if value == _FLOAT4 else None


@_intrinsic
def truncate_lanes(_: Any, value: Any) -> Any:
    """Round each lane towards zero."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(builder.fptosi(arguments[0], _INT_VECTOR), _FLOAT_VECTOR)

    return _FLOAT4(_FLOAT4), generate_code


@_intrinsic
def to_indices(_: Any, value: Any) -> Any:
    """Truncate the first three lanes to a tuple of integers."""
    result_type = types.UniTuple(types.intp, 3)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integers = builder.fptosi(arguments[0], _INT_VECTOR)
        lanes = [builder.sext(builder.extract_element(integers, _INT32(lane)), cgutils.intp_t) for lane in range(3)]
        return context.make_tuple(builder, result_type, lanes)

    return result_type(_FLOAT4), generate_code


def _make_binary_intrinsic(emit_instruction: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """Create an elementwise operation that broadcasts a scalar operand to all four lanes."""

    @_intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = [
                value if value_type == _FLOAT4 else _emit_vector(context, builder, [value] * 4, [value_type] * 4)
                for value, value_type in zip(arguments, signature.args, strict=True)
            ]
            return emit_instruction(builder, *operands)

        return _FLOAT4(left, right), generate_code

    return apply_operation


def _overload_operator(python_operator: Any, select_implementation: Callable[[Any, Any], Any]) -> None:
    overload(python_operator, jit_options={"forceinline": True}, strict=False)(select_implementation)


def _overload_arithmetic(python_operator: Any, instruction: str) -> None:
    operation = _make_binary_intrinsic(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: operation(left, right)) if _FLOAT4 in (left, right) else None

    _overload_operator(python_operator, select_implementation)


_overload_operator(operator.getitem, _select_getitem)
_overload_arithmetic(operator.add, "fadd")
_overload_arithmetic(operator.sub, "fsub")
_overload_arithmetic(operator.mul, "fmul")

# A NaN in the left operand selects the right operand, so any coordinate is a valid index after clamping.
min_lanes = _make_binary_intrinsic(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
max_lanes = _make_binary_intrinsic(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@jit_inline
def accumulate_float4(array: np.ndarray, index: int, value: Float4) -> None:
    """Add `value` to the voxel at the flat `index`."""
    store_float4(array, index, load_float4(array, index) + value)


@jit_inline
def interpolate_linear(start: Float4, end: Float4, fraction: float) -> Float4:
    return start + (end - start) * fraction


@jit_inline
def dot_product(a: Float4, b: Float4) -> Any:
    """Return the float32 dot product over all four lanes."""
    product = a * b
    return (product[0] + product[2]) + (product[1] + product[3])


@jit_inline
def cross_product(a: Float4, b: Float4) -> Float4:
    """Return the cross product of the first three lanes, with zero in the fourth."""
    permuted = a * make_float4(b[1], b[2], b[0], b[3]) - b * make_float4(a[1], a[2], a[0], a[3])
    return make_float4(permuted[1], permuted[2], permuted[0], 0)


@jit_inline
def apply_linear(packed_affine: np.ndarray, vector: Float4) -> Float4:
    """Apply the linear part of a matrix from `pack_affine` to the first three lanes of `vector`."""
    return (
        load_float4(packed_affine, 0) * vector[0]
        + load_float4(packed_affine, 1) * vector[1]
        + load_float4(packed_affine, 2) * vector[2]
    )


@jit_inline
def apply_affine(packed_affine: np.ndarray, point: Float4) -> Float4:
    """Apply a matrix from `pack_affine` to the first three lanes of `point`."""
    return apply_linear(packed_affine, point) + load_float4(packed_affine, 3)


def pack_affine(matrix: np.ndarray) -> np.ndarray:
    """Store each column of a 4 x 4 affine as one Float4, for `apply_linear` and `apply_affine`."""
    return pad_to_float4(matrix[:3].T)


def pad_to_float4(values: np.ndarray) -> np.ndarray:
    """Pad the last axis with zeros to four channels, as contiguous float32."""
    padded = np.zeros((*values.shape[:-1], 4), np.float32)
    padded[..., : values.shape[-1]] = values
    return padded
