"""Builds the optional C++ dropout mask with CMake. The package's metadata is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # A plain C library, so its name carries no Python version.
        return str(Path(*fullname.split("."))) + (".dll" if sys.platform == "win32" else ".so")

    def build_extension(self, ext: Extension) -> None:
        build = str(Path(self.build_temp).resolve())
        package = str(Path(self.get_ext_fullpath(ext.name)).resolve().parent)
        try:
            subprocess.run(["cmake", "-S", str(ROOT), "-B", build], check=True)
            subprocess.run(["cmake", "--build", build, "--config", "Release"], check=True)
            subprocess.run(["cmake", "--install", build, "--prefix", package], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"{error}; dropout on the CPU will use the slower PyTorch mask") from error


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


mask = Extension("torchnorm_ops.libdropout_mask", ["torchnorm_ops/csrc/dropout_mask.cpp"], optional=True)
setup(ext_modules=[mask], cmdclass={"build_ext": CMakeBuild, "bdist_wheel": AnyPythonWheel})
