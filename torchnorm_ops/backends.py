"""The backends that a user can turn off, and the debug log of which one serves a call and why."""

import logging
import os

SWITCH = "TORCHNORM_OPS_DISABLE"
NAMES = ("triton", "hopper_attention", "hopper_matmul", "hopper_wide_norm", "direct_launch", "cpp_dropout")

_log = logging.getLogger("torchnorm_ops")


def _read_switch() -> frozenset[str]:
    names = frozenset(os.environ.get(SWITCH, "").replace(",", " ").split())
    if unknown := sorted(names.difference(NAMES)):
        raise RuntimeError(f"{SWITCH} must list some of {', '.join(NAMES)}, got {', '.join(unknown)}")
    return names


DISABLED = _read_switch()


def serves(backend: str, subject: str, why_not: str | None) -> bool:
    """Logs the answer. `why_not` is the backend's own reason to decline, if it has one."""
    if backend in DISABLED:
        why_not = f"{SWITCH} names it"
    if why_not is None:
        _log.debug("%s serves %s", backend, subject)
    else:
        _log.debug("%s declines %s, because %s", backend, subject, why_not)
    return why_not is None
