"""Installing, importing without the optional parts, and upgrading."""

import shutil
import tarfile
import zipfile

import pytest
import torch
from programs import ROOT, python

USE = """
import sys, torch, torchnorm_ops
from torchnorm_ops.reference import dropout
x = torch.ones(1, 20, requires_grad=True)
op = torch.ops.normops.dropout_add_layer_norm
kept = op(x, None, None, None, 0.5, 1e-5, return_dropout_mask=True, seed=42)
kept[0].sum().backward()
assert "".join(map(str, kept[2][0].tolist())) == "11000010010001000101"
assert not torch.cuda.is_initialized()
print(torchnorm_ops.__file__, dropout.native_library() is not None, "torchnorm_ops.kernels" in sys.modules)
"""


def copy_package(folder):
    shutil.copytree(
        ROOT / "torchnorm_ops", folder / "torchnorm_ops", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )


def build(kind, source, **environment):
    program = f"from setuptools import build_meta; print(build_meta.build_{kind}('dist'))"
    return source / "dist" / python("-c", program, cwd=source, **environment).split()[-1]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    copy_package(source := tmp_path_factory.mktemp("checkout"))
    for name in ("test", "examples"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "CMakeLists.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    return build("sdist", source)


def test_the_sdist_has_no_tests_and_no_examples(sdist):
    """The tests need the rest of a checkout, and the examples are a distribution of their own."""
    with tarfile.open(sdist) as archive:
        folders = {member.name.split("/")[1] for member in archive if member.isdir() and "/" in member.name}
    assert folders == {"torchnorm_ops", "torchnorm_ops.egg-info"}


@pytest.mark.crossing(compiler=[True])
@pytest.mark.parametrize("compiler", [True, False])
def test_a_wheel_from_the_sdist_works_outside_the_checkout(compiler, sdist, tmp_path):
    shutil.unpack_archive(sdist, tmp_path)
    source = tmp_path / sdist.name.removesuffix(".tar.gz")
    wheel = build("wheel", source, **{} if compiler else {"CXX": "no-such-compiler"})
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["torchnorm_ops"]
    native = compiler and shutil.which("c++") is not None
    assert python("-c", USE, cwd=site).split() == [
        str(site / "torchnorm_ops/__init__.py"),
        str(native),
        "False",
    ]


def test_a_bare_checkout_needs_no_triton_and_no_build(tmp_path):
    copy_package(tmp_path)
    printed = python("-c", f"import sys; sys.modules['triton'] = None\n{USE}", cwd=tmp_path)
    assert printed.split()[1:] == ["False", "False"]


def test_the_interpreter_switch_sends_cpu_tensors_to_the_kernels():
    """With any value that Triton takes for on."""
    patched = f"import interpreter; interpreter.patch()\n{USE}"
    assert python("-c", patched, TRITON_INTERPRET="yes").split()[-1] == "True"


COMPILED = """
import torch, torchnorm_ops
torch.compiler.config.cache_key_tag = "the program's own"
function = torch.compile(lambda x: torch.ops.normops.layer_norm(x))
print(round(float(function(torch.tensor([[1.0, 3.0]]))[0, 0]), 2))
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.release
def test_an_upgrade_never_runs_the_old_compile_cache(tmp_path):
    copy_package(tmp_path)
    assert [python("-c", COMPILED, cwd=tmp_path).split() for _ in range(2)][1] == ["-1.0", "1"]
    source = tmp_path / "torchnorm_ops/ops/norm.py"
    source.write_text(
        source.read_text().replace("eps=eps, weight_offset", "center=False, eps=eps, weight_offset")
    )
    assert python("-c", COMPILED, cwd=tmp_path).split() == ["0.45", "0"]


KEYS = """
import sys, torch
sys.path.insert(0, sys.argv[1])
import torchnorm_ops
from torchnorm_ops.kernels.attention.hopper.setting import Setting
assert ".zip" in torchnorm_ops.__file__
print(torch.compiler.config.cache_key_tag, Setting(*[0] * 12), sep="\\n")
"""


@pytest.mark.release
def test_any_change_reaches_the_keys_of_both_caches_even_from_a_zip_file(tmp_path):
    """Triton keys the Hopper kernel on its setting's text."""

    def keys(name):
        archive = shutil.make_archive(tmp_path / name, "zip", tmp_path / "source")
        return python("-c", KEYS, archive, cwd=tmp_path).splitlines()

    copy_package(tmp_path / "source")
    before, source = keys("old"), tmp_path / "source/torchnorm_ops/kernels/attention/hopper/setting.py"
    source.write_text(source.read_text().replace("self.groups * ROWS", "ROWS * self.groups"))
    assert [old != new for old, new in zip(before, keys("new"), strict=True)] == [True, True]


WITHOUT_SHORTCUTS = """
import torch
del torch._C._dynamo.guards._empty_strided_cuda, torch._C._dynamo.guards._reinterpret_tensor
any_requires_grad = torch._C._any_requires_grad
del torch._C._any_requires_grad
import torchnorm_ops
torch._C._any_requires_grad = any_requires_grad  # which PyTorch itself needs
import table
from compare import assert_accurate
for sample in table.samples(map(table.entry, ("rms_norm", "hstu_layer")), ("rich",)):
    assert_accurate(sample, sample(device="cuda" if torch.cuda.is_available() else "cpu"))
print("passed")
"""


@pytest.mark.release
def test_a_torch_without_the_private_shortcuts_gets_the_public_calls():
    patched = "import interpreter; interpreter.patch()\n" * (not torch.cuda.is_available())
    environment = {} if torch.cuda.is_available() else dict(TRITON_INTERPRET="1")
    assert python("-c", patched + WITHOUT_SHORTCUTS, **environment) == "passed\n"
