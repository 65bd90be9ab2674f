"""Rewrites the two kinds of operation that XLA lays out badly on a CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core


def rewritten(program: Any) -> Any:
    """The same jaxpr, with faster convolutions and products. Anything else stays as it is."""
    if isinstance(program, core.Jaxpr):  # From JAX 0.11 on, a `ClosedJaxpr` is one too.
        equations = [_equation(one) for one in program.eqns]
        is_same = all(new is old for new, old in zip(equations, program.eqns, strict=True))
        return program if is_same else program.replace(eqns=equations)
    if isinstance(program, core.ClosedJaxpr):
        inner = rewritten(program.jaxpr)
        return program if inner is program.jaxpr else program.replace(jaxpr=inner)
    return program


def _equation(old: core.JaxprEqn) -> core.JaxprEqn:
    if better := _better(old):
        specs = (jax.ShapeDtypeStruct(one.aval.shape, one.aval.dtype) for one in old.invars)
        [new] = jax.make_jaxpr(jax.jit(functools.partial(better, **old.params)))(*specs).jaxpr.eqns
        return new.replace(invars=old.invars, outvars=old.outvars)
    params = {name: rewritten(value) for name, value in old.params.items()}
    is_same = all(params[name] is value for name, value in old.params.items())
    return old if is_same else old.replace(params=params)


def _better(equation: core.JaxprEqn) -> Callable[..., Any] | None:
    if equation.primitive not in (lax.conv_general_dilated_p, lax.dot_general_p):
        return None
    values: list[Any] = [one.aval for one in (*equation.invars, *equation.outvars)]
    if not all(one.sharding.mesh.empty for one in values):
        return None  # Its types say how it is split over devices, and ours would not.
    if equation.primitive is lax.conv_general_dilated_p:
        return _transposed
    (summed, others), (batched, _) = equation.params["dimension_numbers"]
    are_leading = tuple(summed) == tuple(others) == tuple(range(len(summed)))
    return _of_matrices if are_leading and len(summed) > 1 and not batched else None


def _of_matrices(left: Any, right: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    """A product that sums over several leading axes, as a weight's gradient does over sequences.

    XLA would transpose an operand, and compute all that leads to it again in that slow order. As a
    product of two matrices it needs no transpose. That rounds differently.
    """
    axes = len(dimension_numbers[0][0])
    matrices = (
        one.reshape(math.prod(one.shape[:axes]), math.prod(one.shape[axes:]))
        for one in (left, right)
    )
    over_rows = ((0,), (0,)), ((), ())
    product = lax.dot_general_p.bind(*matrices, dimension_numbers=over_rows, **params)
    return product.reshape(left.shape[axes:] + right.shape[axes:])


def _transposed(images: Any, filters: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    """A convolution of images as NHWC and filters as HWIO, which XLA's fast kernel wants.

    Gradients are laid out otherwise. XLA transposes them by itself, but not inside a while loop,
    where they then take four times as long. The same transposes, made here, give the same bits.
    """
    # Each spec lists where the batch (or the output feature) is, the feature, and then space.
    of_images, of_filters, of_output = dimension_numbers
    last = images.ndim - 1
    channels_last = (0, last, *range(1, last))
    output = lax.conv_general_dilated_p.bind(
        images.transpose(of_images[0], *of_images[2:], of_images[1]),
        filters.transpose(*of_filters[2:], of_filters[1], of_filters[0]),
        dimension_numbers=lax.ConvDimensionNumbers(
            channels_last, (last, last - 1, *range(last - 1)), channels_last
        ),
        **params,
    )
    return output.transpose(np.argsort([of_output[0], *of_output[2:], of_output[1]]))
