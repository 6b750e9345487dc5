"""What the Numba loops need from LLVM: raw memory, atomics, and floats held as their bits.

Numba has no half-precision types, so every dtype is read as integers, whose type tells which it is:
uint64 for float64, uint32 for float32, uint16 for bfloat16 and int16 for float16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba import carray, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, overload


def _reinterpret(source: Any, target: Any) -> Any:
    @intrinsic
    def cast(typing: Any, value: Any) -> Any:
        return target(source), lambda context, ir, _, args: ir.bitcast(
            args[0], context.get_value_type(target)
        )

    return cast


_float32 = _reinterpret(types.uint32, types.float32)
_float64 = _reinterpret(types.uint64, types.float64)
_bits32 = _reinterpret(types.float32, types.uint32)
_bits64 = _reinterpret(types.float64, types.uint64)


@intrinsic
def _pointer(typing: Any, address: Any, like: Any) -> Any:
    result = types.CPointer(like)
    return result(types.int64, like), lambda context, ir, _, args: ir.inttoptr(
        args[0], context.get_value_type(result)
    )


@intrinsic
def claim(typing: Any, counter: Any) -> Any:
    """Adds 1 to `counter[0]` atomically, and returns what it was."""

    def emit(context: Any, ir: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, ir, args[0]).data
        return ir.atomic_rmw("add", data, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), emit


def _by_type(choose: Callable[..., Any]) -> Any:
    """Makes a compiled function whose body `choose` picks from the types of its arguments."""
    overload(choose, strict=False)(choose)
    return choose


@_by_type
def span(address: Any, start: Any, count: Any, like: Any) -> Any:
    """Entries `start:start + count` from `address` on, as an array of `like`'s type."""
    width = like.bitwidth // 8
    return lambda address, start, count, like: carray(_pointer(address + start * width, like), count)


@_by_type
def magnitude(bits: Any) -> Any:
    """The bits without the sign. They sort as the absolute values do, with NaN last."""
    cast = getattr(np, bits.name)
    mask = cast((1 << bits.bitwidth - 1) - 1)
    return lambda bits: cast(bits & mask)


@_by_type
def native(bits: Any) -> Any:
    """The number, as a float32 unless it is a float64."""
    return {
        types.uint64: lambda bits: _float64(bits),
        types.uint32: lambda bits: _float32(bits),
        types.uint16: lambda bits: _float32(np.uint32(np.uint32(bits) << 16)),
        types.int16: lambda bits: _from_float16(bits),
    }[bits]


@_by_type
def value(bits: Any) -> Any:
    """The number, as a float64."""
    return lambda bits: np.float64(native(bits))


@_by_type
def rounded(number: Any, like: Any) -> Any:
    """The bits of the nearest value of `like`'s dtype. Half precision goes through float32, as in torch."""
    return {
        types.uint64: lambda number, like: _bits64(number),
        types.uint32: lambda number, like: _bits32(np.float32(number)),
        types.uint16: _to_bfloat16,
        types.int16: lambda number, like: _to_float16(np.float32(number)),
    }[like]


def _to_bfloat16(number: Any, like: Any) -> Any:
    narrow = np.float32(number)
    bits = _bits32(narrow)
    nearest = np.uint32(bits + 0x7FFF + (bits >> 16 & 1))
    return np.uint16((nearest if narrow == narrow else np.uint32(0x7FC00000)) >> 16)


@intrinsic
def _from_float16(typing: Any, bits: Any) -> Any:
    return types.float32(types.int16), lambda context, ir, _, args: ir.fpext(
        ir.bitcast(args[0], llvm.HalfType()), llvm.FloatType()
    )


@intrinsic
def _to_float16(typing: Any, number: Any) -> Any:
    return types.int16(types.float32), lambda context, ir, _, args: ir.bitcast(
        ir.fptrunc(args[0], llvm.HalfType()), llvm.IntType(16)
    )


def converts_float16() -> bool:
    """Whether the CPU has instructions for it. Without them LLVM calls a library that may be absent."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))
