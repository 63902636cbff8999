"""The recommender example: reading ratings, training, cached serving and export."""

import codecs
import math
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from programs import ROOT, python

from examples.recommender import export, fit, ratings
from examples.recommender.model import Config, Recommender, pack
from examples.training import World

# User, item, rating, time. User 9 has too few to keep.
EVENTS = [(7, 30, 4, 881250951), (2, 10, 5, 881250900), (7, 10, 3, 881250949), (9, 50, 1, 881250000)]
EVENTS += [(2, 1200, 2, 881250800), (7, 20, 1, 881250951), (2, 30, 4, 881250999)]


def lines(template, header=""):
    return header + "".join(template.format(*event) + "\n" for event in EVENTS)


CSV = lines("{},{},{}.0,{}", "userId,movieId,rating,timestamp\n")
FILES = {
    "u.data": lines("{}\t{}\t{}\t{}"),
    "ratings.dat": lines("{}::{}::{}::{}"),
    "ratings.csv": CSV,
    "ml.inter": lines("{}\t{}\t{}\t{}", "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"),
    "spaces": lines("{}  {} {} {} "),
    "windows": codecs.BOM_UTF8 + CSV.replace("\n", "\r\n").encode(),
    "comments": "# exported by a script\n" + CSV,
    "utf-16": CSV.encode("utf-16"),
    "european": lines("{};{};{},5;{};", "My ratings;;;;\n\nUser ID;Movie ID;Rating;Timestamp;\n") + ";;;;\n",
    "reordered": lines('"{3:,}",{1}.0,"a, b",{0}', "timestamp,item,note,user\n"),
    "dates": re.sub(r"881250(\d)(\d)(\d)", r"1997-12-04 0\1:0\2:0\3", CSV),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", FILES)
def test_every_layout_reads_alike(name, tmp_path):
    data = ratings.read(write(tmp_path / name, FILES[name]))
    assert [[data.item_ids[item] for item in user] for user in data.users] == [
        ["1200", "10", "30"],
        ["10", "30", "20"],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found no user with at least 3 ratings"),
        (b"PK\x03\x04", "unpack it"),
        ("userId,movieId,rating\n1,2,3\n", "line 1: the header names no timestamp column"),
        ("1::Toy Story::Comedy\n", "line 1: without a header, expected user, item, rating and timestamp"),
        (CSV + "1,2\n", "line 9: expected 4 columns"),
        (CSV + "1,2,3,5,881250951\n", "line 9: expected 4 columns"),
        (CSV + "#REF!,2,3,881250951\n", "line 9: the user must be a whole number, got '#REF!'"),
        (CSV + "1,,3,881250951\n", "line 9: the item must be a whole number, got ''"),
        (CSV + "1,2,3,8.81E+08\n", "line 9: the timestamp must be whole seconds"),
        (CSV + "1,2,3,01/02/1998\n", "line 9: the timestamp must be whole seconds"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(content, message, tmp_path):
    with pytest.raises(ratings.RatingsError, match=message):
        ratings.read(write(tmp_path / "ratings", content))


def test_bad_flags_fail_before_training(tmp_path):
    kept = write(tmp_path / "model.pt2", "precious")
    assert "would overwrite" in python("-m", "examples.recommender", "--export", kept, succeeds=False)
    assert kept.read_text() == "precious"
    with pytest.raises(ratings.RatingsError, match="No such file"):
        ratings.read(tmp_path / "missing")


def test_metrics():
    users = [[0, 1], [5, 3], [0, 15], [0, 19]]
    scores = -torch.arange(20.0)
    scores[19] = scores[1]  # a tie counts against the held-out item
    hit_rate, ndcg = fit.evaluate(lambda batch: scores.expand(len(batch), -1), users)
    assert (hit_rate, ndcg) == pytest.approx((3 / 4, (2 / math.log2(3) + 1 / math.log2(6)) / 4))


@pytest.mark.slow
def test_it_learns_and_serves():
    printed = python("-m", "examples.recommender", "--epochs", 8)
    popular, ours = map(float, re.findall(r"HR@10 (\S+)", printed))
    assert printed.startswith("generated data, not real ratings")
    assert ours > 3 * popular
    assert "cached steps equal a full pass" in printed


def small(device, **options):
    torch.manual_seed(0)
    return Recommender(Config(200, max_length=40, dropout=0.0, **options)).to(device)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_twin_has_the_same_loss_and_gradients(recompute, device):
    found = []
    for model in (small(device, recompute=recompute), small(device, plain=True)):
        loss = fit.loss(model, ratings.generate(9).users, World(torch.device(device)))
        found.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_cached_steps_equal_a_full_pass(device):
    model, users = small(device).eval(), ratings.generate(9).users
    cache = model.prefill(*pack([history[:-5] for history in users], device))
    for start, end in ((-5, -2), (-2, -1), (-1, None)):
        scores, cache = model.extend(
            torch.tensor([history[start:end] for history in users], device=device), cache
        )
        want = model(*pack([history[:end] for history in users], device), last_only=True)
        torch.testing.assert_close(scores, want, rtol=1e-4, atol=1e-5)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_the_stack_compiles_as_one_graph(device):
    model, backend = small(device, recompute=True), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for users in (9, 4, 6):
        batch = pack(ratings.generate(users).users, device)
        torch.testing.assert_close(compiled(*batch), model(*batch), rtol=1e-4, atol=1e-5)


@pytest.mark.cuda
def test_a_whole_training_step_in_one_cuda_graph():
    """Each batch is padded to a fixed number of tokens, which the loss ignores."""

    def padded(users):
        items, offsets = pack([history[:-1] for history in users], "cuda")
        targets, _ = pack([history[1:] for history in users], "cuda")
        return F.pad(items, (0, 320 - len(items))), offsets, F.pad(targets, (0, 320 - len(items)), value=-100)

    def trainer(model):
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)

        def step(items, offsets, targets):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(items, offsets), targets)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    users = ratings.generate(32).users
    first, *others = [padded(users[start : start + 8]) for start in range(0, 32, 8)]
    eager, graphed = trainer(small("cuda", recompute=True)), trainer(small("cuda", recompute=True))
    eager(*first)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        graphed(*first)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        loss = graphed(*first)
    for batch in others:
        torch._foreach_copy_(first, batch)
        graph.replay()
        torch.testing.assert_close(loss, eager(*batch), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_cpp_program_reproduces_python(device, tmp_path):
    model, package = small(device).eval(), tmp_path / "model.pt2"
    histories = [*ratings.generate(5).users, [3]]
    export.export(model, package)
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, f"-DTORCH_ROOT={Path(torch.__file__).parent}"], check=True
    )
    subprocess.run(["cmake", "--build", tmp_path, "--target", "serve"], check=True)
    assert "python" not in " ".join(
        re.findall(r"^\s*(\S+)", subprocess.getoutput(f"ldd {tmp_path}/serve"), re.M)
    )

    for batch in (histories, histories[-1:]):
        printed = subprocess.check_output(
            [tmp_path / "serve", package, *(" ".join(map(str, h)) for h in batch)], text=True
        )
        got = torch.tensor(
            [[list(map(float, pair.split(":"))) for pair in line.split()] for line in printed.splitlines()]
        )
        want = model(*pack(batch, device), last_only=True).cpu().topk(10)
        assert got[..., 0].tolist() == want.indices.tolist()
        torch.testing.assert_close(got[..., 1], want.values, rtol=1e-4, atol=1e-4)
    refused = subprocess.run([tmp_path / "serve", package, "1 200"], capture_output=True, text=True)
    assert (refused.returncode, "item numbers from 0 to 199" in refused.stderr) == (1, True)
