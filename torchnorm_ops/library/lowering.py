"""What each kind of private op becomes under each compiler. An eager call always runs the op itself."""

import sys
from enum import Enum, auto
from typing import NamedTuple

from .. import internals


class Form(Enum):
    CALL = auto()  # the graph calls the op
    KERNELS = auto()  # the graph holds its Triton kernels
    FORMULA = auto()  # the graph holds the ops of its formula
    REFUSED = auto()


CALL, KERNELS, FORMULA, REFUSED = Form


class Lowering(NamedTuple):
    compile: Form  # torch.compile
    export: Form  # an exported program's `run_decompositions()`
    package: Form  # an AOTInductor package, which has to run where no op of ours is registered
    onnx: Form

    def current(self) -> Form:
        """For the compiler that is tracing now."""
        if is_exporting_onnx():
            return self.onnx
        if internals.export_keeps_custom_ops():
            return self.export
        return self.package if internals.building_aot_package() else self.compile

    def without_kernels(self) -> "Lowering":
        """For a call that has none to embed. Calling the op keeps eager's bits."""
        return self._replace(
            compile=CALL if self.compile is KERNELS else self.compile,
            package=FORMULA if self.package is KERNELS else self.package,
        )

    def without_onnx(self) -> "Lowering":
        """For an op on jagged sequences. ONNX can neither search offsets nor refuse bad ones."""
        return self._replace(onnx=REFUSED)


EMBEDDED = Lowering(compile=KERNELS, export=CALL, package=KERNELS, onnx=FORMULA)
# It is made of other ops, and exists only to choose what backward keeps.
INLINED = Lowering(compile=FORMULA, export=CALL, package=FORMULA, onnx=FORMULA)
# It works in place, where a trace would copy.
OPAQUE = Lowering(compile=CALL, export=CALL, package=FORMULA, onnx=FORMULA)
# A backward. A compiler would merge its recomputation with the forward, and save the result after all.
RECOMPUTING = Lowering(compile=CALL, export=CALL, package=CALL, onnx=FORMULA)
# It writes to an argument. Inductor would copy a view that an embedded kernel writes to.
IN_PLACE = Lowering(compile=CALL, export=FORMULA, package=FORMULA, onnx=REFUSED)


def is_exporting_onnx() -> bool:
    # Nobody exports without having imported that module, which is slow to load.
    module = sys.modules.get("torch.onnx")
    return module is not None and module.is_in_onnx_export()
