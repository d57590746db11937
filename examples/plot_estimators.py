"""Draws each gradient estimator: python examples/plot_estimators.py [--out estimators.png]"""

import functools

import jax
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

import qscale
from qscale import Quantizer, functions

_OUT = flags.DEFINE_string("out", "estimators.png", "The picture to write.")


def _quantizer(name: str, state: dict[str, float] | None = None, **options: object) -> object:
    return functools.partial(
        qscale.fake_quantize, quantizer=Quantizer(name, **options), state=state
    )


PANELS = {
    'int3, "clipped"': _quantizer("int3", scale=0.4),
    'int3, "identity"': _quantizer("int3", scale=0.4, estimator="identity"),
    "int3, Ewgs(0.8)": _quantizer("int3", scale=0.4, estimator=qscale.Ewgs(0.8)),
    "int3, Lsq()": _quantizer("int3", {"step": 0.4}, scale=qscale.Lsq()),
    "uint2, Pact()": _quantizer("uint2", {"clip": 1.2}, scale=qscale.Pact()),
    'binary, "clipped"; ste_sign': functions.ste_sign,
    'binary, "approx_sign"': functions.approx_sign,
    "binary, SwishSign(5)": functions.swish_sign,
    "ste_heaviside": functions.ste_heaviside,
    "ste_tern(threshold=0.4)": functools.partial(functions.ste_tern, threshold=0.4),
    'dorefa(mode="activations")': functions.dorefa,
    'dorefa(mode="weights")': functools.partial(functions.dorefa, mode="weights"),
}


def main(argv: list[str]) -> None:
    x, figure = np.linspace(-2, 2, 801, dtype="f"), Figure(figsize=(12, 7), layout="constrained")
    for axes, (title, function) in zip(figure.subplots(3, 4, sharex=True).flat, PANELS.items()):
        y, pullback = jax.vjp(function, x)
        axes.plot(x, y, label="value")
        axes.plot(x, pullback(np.ones_like(x))[0], "--", label="gradient, for a cotangent of 1")
        axes.set_title(title, fontsize=11)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(_OUT.value, dpi=80)


if __name__ == "__main__":
    app.run(main)
