"""A norm over dimension 1: the plain norm of a view with the channels last."""

from typing import Any

from ..meta import norm as norm_meta
from ..meta.channel_norm import Backward, Forward, Gradients, Results
from . import norm


def _as_rows(a: Forward, kind: Any, **more: Any) -> Any:
    return kind(a.x.movedim(1, -1), a.weight, a.bias, a.eps, a.center, a.activation, **more)


def results(a: Forward) -> Results:
    y, stats = norm.results(_as_rows(a, norm_meta.Forward))
    return Results(y.movedim(-1, 1), stats)


def gradients(a: Backward) -> Gradients:
    needs = norm_meta.Gradients(**a.needs._asdict())
    found = norm.gradients(
        _as_rows(a, norm_meta.Backward, stats=a.stats, dy=a.dy.movedim(1, -1), needs=needs)
    )
    return Gradients(None if found.x is None else found.x.movedim(-1, 1), found.weight, found.bias)
