"""`torch.onnx.export`, which is given each op's formula in PyTorch, on any device."""

import sys
from typing import Any


def is_exporting() -> bool:
    # Nobody exports without having imported that module, which is slow to load.
    module = sys.modules.get("torch.onnx")
    return module is not None and module.is_in_onnx_export()


def check_exportable(a: Any) -> None:
    if hasattr(a, "seq_offsets"):
        raise RuntimeError(
            "torch.onnx.export cannot export jagged attention: use torch.export and AOTInductor"
        )
    if getattr(a, "seed", None) is not None:
        raise RuntimeError(
            f"dropout must be off for torch.onnx.export, got a probability of {a.p}: "
            "pass training=False or dropout_p=0"
        )
