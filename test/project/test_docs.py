"""The docs' Python blocks run, their links lead somewhere, and their signatures are the ops'."""

import re

import pytest
import table
from programs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEMAS = {entry.name: entry.op.default._schema for entry in (*table.OPS, table.APPEND)}


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.M | re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", read(page), flags=re.M | re.S)
    return [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", prose, re.M)]


def signatures(page):
    """Each op's name and its arguments' names. Only shorthand that this page defines is spelled out."""
    text = "\n".join(blocks(page, "text"))
    shorthand = dict(re.findall(r"^([A-Z]{2,}) = (.*(?:\n +.*)*)", text, re.M))
    for name, arguments in re.findall(r"^(\w+)\(([^)]*)\)", text, re.M):
        if name in SCHEMAS:
            arguments = re.sub(r"\b[A-Z]{2,}\b", lambda word: shorthand.get(word[0], word[0]), arguments)
            yield name, [argument.split("=")[0].strip() for argument in arguments.split(",")]


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace, and make their own assertions."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    def resolves(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page))
    assert [link for link in links if not resolves(*link)] == []


def test_every_op_has_its_signature():
    documented = [signature for page in PAGES for signature in signatures(page)]
    for name, arguments in documented:
        schema = SCHEMAS[name].arguments
        keywords = [argument.name for argument in schema if argument.kwarg_only]
        positional = [argument.name for argument in schema if not argument.kwarg_only]
        assert arguments == positional + (["*", *keywords] if keywords else []), name
    # An op that has RMS in place of LN shares the other's signature.
    names = {name for name, _ in documented}
    assert {name for name in SCHEMAS if not {name, name.replace("_rms_", "_layer_")} & names} == set()


def test_the_readme_counts_the_ops():
    counts = re.search(r"(\d+) fused ops.*?(\d+) are \*row ops\*", read(ROOT / "README.md"), re.S)
    assert counts.groups() == (str(len(SCHEMAS)), str(len(table.ROW_OPS)))
