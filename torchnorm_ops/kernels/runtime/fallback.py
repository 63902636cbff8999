"""A Gluon kernel serves only some calls, and may fail to build. Either way, a slower launch stands in."""

import warnings
from collections.abc import Callable
from typing import Any

import triton

from ... import backends
from ...meta.common import Empty, Launch
from .launcher import BuildError, Grid, Launcher, building


class FallibleLauncher(Launcher):
    """Tells a failed build, which falls back, from a failed launch."""

    def launch_through_triton(self, grid: Grid, *values: Any, **keywords: Any) -> None:
        with building():
            self.compile(**keywords)
        super().launch_through_triton(grid, **keywords)


def with_fallback(
    backend: str,
    *,
    subject: str,
    why_never: str | None,
    why_not: Callable[[Any], str | None],
    prepare: Callable[[Any], Launch],
    otherwise: Launch,
) -> Launch:
    """`why_never` holds for all calls with this key, and `why_not` is asked on each. Both go to the log."""
    prepared: Launch | None = None

    def launch(a: Any, results: Any, empty: Empty) -> None:
        nonlocal why_never, prepared
        if backends.serves(backend, subject, why_never or why_not(a)):
            try:
                if prepared is None:
                    prepared = prepare(a)
                return prepared(a, results, empty)
            except (BuildError, triton.OutOfResources) as error:
                why_never = f"Gluon failed: {error.__cause__ or error!r}"
                kind = backend.removeprefix("hopper_")
                warnings.warn(
                    f"torchnorm_ops runs its slower {kind} kernels, because {why_never}", stacklevel=1
                )
        otherwise(a, results, empty)

    return launch
