"""The gated MLP of a transformer, alone or with the norm and the residual adds around it."""

from . import block  # noqa: F401
