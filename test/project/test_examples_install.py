"""The examples as a distribution of their own, `torchnorm_examples`."""

import re
import shutil
import subprocess
from importlib.metadata import Distribution

import pytest
from programs import ROOT, python

import torchnorm_ops

EXAMPLES = ROOT / "examples"


def sources(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*.py"))
    return sorted(path for path in found if path.parts[0] != "build")


def git(folder, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


@pytest.fixture
def clone(tmp_path):
    """A repository with the examples as they are now, committed or not."""
    litter = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    shutil.copytree(EXAMPLES, (folder := tmp_path / "clone") / "examples", ignore=litter)
    for name in (".gitignore", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "commit --message examples"):
        git(folder, *command.split())
    return folder


def install(requirement, site):
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    python("-m", "pip", "install", *offline, "--target", site, requirement, cwd=site.parent)
    return site


def test_a_second_install_has_every_module_and_no_litter(clone, tmp_path):
    """A new subpackage fails here until examples/pyproject.toml lists it."""
    install(clone / "examples", tmp_path / "first")
    site = install(clone / "examples", tmp_path / "second")
    assert sources(site) == ["torchnorm_examples" / path for path in sources(EXAMPLES)]
    assert git(clone, "status", "--porcelain") == ""

    distribution = Distribution.at(*site.glob("*.dist-info"))
    assert distribution.version == torchnorm_ops.__version__
    assert f"torchnorm-ops>={torchnorm_ops.__version__}" in distribution.requires
    assert distribution.metadata.get_all("Provides-Extra") == ["huggingface", "torchrec"]


def test_the_examples_use_only_public_ops_and_relative_imports():
    forbidden = re.compile(r"^ *(?:from|import) examples\b|from torchnorm_ops|torchnorm_ops\.|ops\._", re.M)
    found = {path: forbidden.findall((EXAMPLES / path).read_text("utf-8")) for path in sources(EXAMPLES)}
    assert {path: uses for path, uses in found.items() if uses} == {}


USE = """
import pickle, sys, torch, torch._inductor
sys.modules.update(examples=None, transformers=None, torchrec=None)  # no checkout, and no extra
from torchnorm_examples import dit, gemma, gpt, masks, modules, quickstart
from torchnorm_examples.huggingface import swap_norms
from torchnorm_examples.recommender import __main__
from torchnorm_examples.recommender.bias import TIME_BOUNDARIES

x, offsets = torch.randn(5, 8), torch.tensor([0, 2, 5])
layer = modules.STULayer(modules.STULayerConfig(8, 2, 4, 4, sla_k1=2))
model = torch.nn.ModuleList([layer, torch.nn.LayerNorm(8), modules.RMSNorm(8)]).eval()
want = model[1](layer(x, None, offsets, 3, None))
assert swap_norms(model) == 1
layer, norm, _ = pickle.loads(pickle.dumps(model))
torch.testing.assert_close(norm(layer(x, None, offsets, 3, None)), want)

graphs = []
torch._inductor.compile = lambda graph, *_: graphs.append(graph.code) or graph
compiled = torch.compile(lambda: norm(x + x), backend="normops", options={"normops.everywhere": True})
torch.testing.assert_close(compiled(), norm(x + x))
assert "dropout_add_layer_norm" in graphs[0]
print(modules.__file__)
"""


@pytest.mark.release
@pytest.mark.parametrize("requirement", ["{}/examples", "git+file://{}#subdirectory=examples"])
def test_the_installed_examples_work_outside_the_checkout(requirement, clone, tmp_path):
    site = install(requirement.format(clone), tmp_path / "site")
    shutil.rmtree(clone)
    (site / "torchnorm_ops").symlink_to(ROOT / "torchnorm_ops")
    outside = dict(cwd=tmp_path, PYTHONPATH=str(site))
    assert python("-c", USE, **outside).strip() == str(site / "torchnorm_examples/modules.py")
    usage = python("-m", "torchnorm_examples.huggingface", "--help", **outside)
    assert usage.startswith("usage: python -m torchnorm_examples.huggingface")
