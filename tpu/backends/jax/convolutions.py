"""Keeps convolutions fast inside a loop on a CPU.

XLA's fast kernel wants images as NHWC and filters as HWIO, and a convolution's gradients are laid
out otherwise. XLA transposes them by itself, but not inside a while loop, where they then take
four times as long. The same transposes, made here, give the same bits.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core


def canonical(program: Any) -> Any:
    """A jaxpr with every convolution laid out so. Anything else is returned as it is."""
    if isinstance(program, core.Jaxpr):  # From JAX 0.11 on, a `ClosedJaxpr` is one too.
        equations = [_equation(one) for one in program.eqns]
        is_same = all(new is old for new, old in zip(equations, program.eqns, strict=True))
        return program if is_same else program.replace(eqns=equations)
    if isinstance(program, core.ClosedJaxpr):
        inner = canonical(program.jaxpr)
        return program if inner is program.jaxpr else program.replace(jaxpr=inner)
    return program


def _equation(old: core.JaxprEqn) -> core.JaxprEqn:
    if old.primitive is lax.conv_general_dilated_p:
        call = jax.jit(lambda images, filters: _transposed(images, filters, **old.params))
        specs = (jax.ShapeDtypeStruct(one.aval.shape, one.aval.dtype) for one in old.invars)
        [new] = jax.make_jaxpr(call)(*specs).jaxpr.eqns
        return new.replace(invars=old.invars, outvars=old.outvars)
    params = {name: canonical(value) for name, value in old.params.items()}
    is_same = all(params[name] is value for name, value in old.params.items())
    return old if is_same else old.replace(params=params)


def _transposed(images: Any, filters: Any, *, dimension_numbers: Any, **params: Any) -> Any:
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
