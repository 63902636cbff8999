"""The recommender example: reading ratings, training, cached serving and export."""

import codecs
import gzip
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compare import compile_backend
from programs import ROOT, python
from recommenders import EACH_MODEL, small

from examples.recommender import __main__ as command
from examples.recommender import export, fit, ratings
from examples.recommender.batch import hold_out, last_times, pack
from examples.recommender.model import IGNORED, TEMPERATURE
from examples.recommender.ratings import Rating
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
    "a commented header": lines("{3},{0},{1},{2}", "# timestamp,user,item,rating\n# user, item\n"),
    "titles like comments": lines("#1 Hit,{0},{1},{3}", "title,user,item,timestamp\n"),
    "titles like headers": lines("Time,Movie,{0},{1},{3}", "title,kind,user,item,timestamp\n"),
    "a note over two lines": lines('{},{},{},{},"Good,\nlong"', "user,item,rating,timestamp,note\n"),
    "line separators in titles": lines("{},{},{},{},a\u2028b\x85c\fd", "user,item,rating,timestamp,title\n"),
    "quotes in titles": lines('{}\t{}\t{}\t{}\t"Weird Al" on 12"', "user\titem\trating\ttimestamp\ttitle\n"),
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
    assert [[data.item_ids[item] for item, _ in user] for user in data.users] == [
        ["1200", "10", "30"],
        ["10", "30", "20"],
    ]
    times = [time for _, time in data.users[0]]
    dates = [881222400, 881226000, 881226549]  # 08:00:00, 09:00:00 and 09:09:09 in UTC
    assert times == (dates if name == "dates" else [881250800, 881250900, 881250999])


TITLED = lines("{},{},{},{},Amélie", "user,item,rating,timestamp,title\n")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_until_it_is_named(encoding, tmp_path, monkeypatch):
    want = ratings.read(path := write(tmp_path / "ratings", TITLED))
    with pytest.raises(ratings.RatingsError, match=r"can't decode byte .* Give its --encoding"):
        ratings.read(write(path, TITLED.encode(encoding)))
    monkeypatch.setattr(sys, "argv", ["recommender", str(path), "--encoding", encoding])
    assert command.parse_flags()[1] == want
    with pytest.raises(ratings.RatingsError, match="unknown encoding: utf-9"):
        ratings.read(path, "utf-9")


OPEN_QUOTE = TITLED.replace("Amélie", '"Weird Al', 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "found no user with at least 3 ratings"),
        pytest.param(gzip.compress(CSV.encode()), "unpack it", id="archive"),
        (OPEN_QUOTE, "line 2: a quote opens here"),
        (OPEN_QUOTE.replace("Amélie", '12"', 1), "line 2: a quote opens here"),
        pytest.param(OPEN_QUOTE + "1,2,3,4,a\n" * 20_000, "line 2: a quote opens here", id="long quote"),
        (CSV + '# so,"they say\n1,2,3,4\n', "line 9: a quote opens here"),
        ("1;2;3;4\n" + lines("{},{},{},{}"), "line 1: without a header"),
        (CSV + "####,2,3,881250951\n", "line 9: the user must be a whole number, got '####'"),
        (CSV + "#¡REF!,2,3,881250951\n", "line 9: the user must be a whole number"),
        ("userId,movieId,rating\n1,2,3\n", "line 1: the header names no timestamp column"),
        ("1::Toy Story::Comedy\n", "line 1: without a header, expected user, item, rating and timestamp"),
        (CSV + "1,2\n", "line 9: expected 4 columns"),
        (CSV + "1,2,3,5,881250951\n", "line 9: expected 4 columns"),
        (CSV + "#REF!,2,3,881250951\n", "line 9: the user must be a whole number, got '#REF!'"),
        (CSV + "1,,3,881250951\n", "line 9: the item must be a whole number, got ''"),
        (CSV + "1,2,3,8.81E+08\n", "line 9: the timestamp must be whole seconds"),
        (CSV + f"1,2,3,{2**63}\n", "line 9: the timestamp must be whole seconds"),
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


def test_a_querys_time_is_the_next_ratings_or_the_requests():
    batch = pack(
        [[Rating(4, 10), Rating(5, 20), Rating(6, 35)], [], [Rating(7, 2**62 + 1)]], [50, 60, 2**62 + 3]
    )
    assert {name: tensor.tolist() for name, tensor in batch._asdict().items()} == dict(
        items=[4, 5, 6, 7],
        offsets=[0, 3, 3, 4],
        key_times=[10, 20, 35, 2**62 + 1],
        query_times=[20, 35, 50, 2**62 + 3],
    )


def test_evaluation_shows_the_held_out_time_and_not_its_item():
    shown = []
    fit.evaluate(lambda *asked: shown.append(asked) or torch.zeros(1, 3), [[Rating(0, 10), Rating(2, 25)]])
    assert shown == [([[Rating(0, 10)]], [25])]


def test_metrics():
    users = [[Rating(item, 0) for item in items] for items in ([0, 1], [5, 3], [0, 15], [0, 19])]
    scores = -torch.arange(20.0)
    scores[19] = scores[1]  # a tie counts against the held-out item
    hit_rate, ndcg = fit.evaluate(lambda batch, _: scores.expand(len(batch), -1), users)
    assert (hit_rate, ndcg) == pytest.approx((3 / 4, (2 / math.log2(3) + 1 / math.log2(6)) / 4))


@pytest.mark.release
def test_it_learns_and_serves():
    printed = python("-m", "examples.recommender", "--epochs", 8)
    popular, ours = map(float, re.findall(r"HR@10 (\S+)", printed))
    assert printed.startswith("generated data, not real ratings")
    assert ours > 3 * popular
    assert re.search(r"takes [\d.]+ ms with the cache, and [\d.]+ ms without", printed)
    assert "cached steps equal a full pass" in printed


@pytest.mark.release
def test_the_papers_model_learns_from_the_times():
    """In the generated data, the time until the next rating gives away the next item."""
    printed = python("-m", "examples.recommender", "--paper", "--epochs", 30)
    popular, told, withheld = map(float, re.findall(r"NDCG@10 (\S+)", printed))
    assert told > withheld > 3 * popular
    assert "cached steps equal a full pass" in printed


@EACH_MODEL
@pytest.mark.parametrize("recompute", [False, True])
def test_the_twin_has_the_same_loss_and_gradients(kind, recompute, device):
    found = []
    for model in (small(device, kind, recompute=recompute), small(device, kind, plain=True)):
        torch.manual_seed(1)  # the same negatives
        loss = fit.loss(model, **fit.inputs(ratings.generate(9).users, World(torch.device(device))))
        found.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "negatives"), [("", 0), ("--paper", 128), ("--paper --negatives 0", 0), ("--negatives 7", 7)]
)
def test_only_the_papers_model_samples_by_default(flags, negatives, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["recommender", *flags.split()])
    assert command.parse_flags()[0].negatives == negatives


def test_the_sampled_loss_is_a_softmax_over_the_scores_that_are_served(device):
    model, batch = small(device, "sampled"), pack(*hold_out(ratings.generate(3).users), device)
    following = torch.arange(len(batch.items), device=device)
    following[-1] = IGNORED
    torch.manual_seed(1)
    got = model(*batch, following=following)
    torch.manual_seed(1)
    negatives = torch.randint(200, (len(following), 16), device=device)
    for token, logits in enumerate(model(*batch)[:-1] / TEMPERATURE):
        rivals = logits[[token, *(item for item in negatives[token].tolist() if item != token)]]
        torch.testing.assert_close(got[token], -rivals.log_softmax(0)[0], rtol=1e-4, atol=1e-4)
    assert got[-1] == 0


def test_the_papers_model_follows_its_twins_loss_curve(device):
    users, world, curves = ratings.generate(32).users, World(torch.device(device)), []
    for plain in (False, True):
        curves.append(
            torch.tensor(fit.train(small(device, "paper", plain=plain), users, 40, 30, world, seed=0))
        )
    assert curves[0][-1] < 0.75 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=0, atol=2e-2 if device == "cuda" else 1e-4)  # the GPU uses bf16


def test_the_twin_serves_histories_that_fill_the_model(capsys):
    data = ratings.generate(2)
    data.users[0] = [Rating(time % 7, time) for time in range(50)]
    command.serve(small("cpu", plain=True), data)
    assert "cached steps equal a full pass" in capsys.readouterr().out


def test_the_papers_layer_is_the_papers_formula():
    layer, x = small("cpu", "paper").layers[0], torch.randn(6, 64)
    torch.nn.init.normal_(layer.output_bias)
    times = torch.tensor([5, 5, 6, 70, 4000, 10**6, 10**8])
    u, *vqk = F.silu(F.layer_norm(x, [64], eps=1e-6) @ layer.uvqk_weight).chunk(4, 1)
    v, q, k = [t.view(6, 2, 32).transpose(0, 1) for t in vqk]
    weights = torch.zeros(2, 6, 6)
    for i, j in torch.tril_indices(6, 6).T.tolist():
        bucket = int(math.log(max(times[i + 1] - times[j], 1)) / 0.301)
        bias = layer.relative_bias.position[39 + j - i] + layer.relative_bias.time[bucket]
        weights[:, i, j] = F.silu((q[:, i] * k[:, j]).sum(1) + bias) / 40
    y = u * F.layer_norm((weights @ v).transpose(0, 1).flatten(1), [64], eps=1e-6)
    want = x + y @ layer.output_weight + layer.output_bias
    torch.testing.assert_close(layer(x, torch.tensor([0, 6]), (times[:-1], times[1:])), want)


@pytest.mark.parametrize("kind", ["default", "paper"])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_the_stack_compiles_as_one_graph(kind, device):
    model, backend = small(device, kind, recompute=True), compile_backend(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for users in (9, 4, 6):
        batch = pack(*hold_out(ratings.generate(users).users), device)
        torch.testing.assert_close(compiled(*batch), model(*batch), rtol=1e-4, atol=1e-5)


@pytest.mark.cuda
def test_a_whole_training_step_in_one_cuda_graph():
    """Each batch is padded to a fixed number of tokens, which the loss ignores."""

    def padded(users):
        items, offsets, *_ = pack(*hold_out(users), "cuda")
        targets = pack([history[1:] for history in users], last_times(users), "cuda").items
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


def words(history, request_time, timed):
    if not timed:
        return " ".join(str(item) for item, _ in history)
    return " ".join([*(f"{item}@{time}" for item, time in history), f"@{request_time}"])


FORM = "ITEM@TIME ITEM@TIME @REQUEST_TIME"
REFUSED = {
    "default": dict.fromkeys(["1 200", "", "1@5 @6"], "item numbers from 0 to 199"),
    "paper": dict.fromkeys(["1 2", "1@5", "@6", "", "1@5 2 @6", "1@ 5 @6", "1@-5 @6", "1@5.5 @6"], FORM)
    | dict.fromkeys(["1@5 @6 2@7", f"1@5 @{2**63}"], FORM)
    | {"200@5 @6": "item numbers from 0 to 199", "1@5 @4": "times must not decrease"},
}


class Sum(torch.nn.Module):
    def forward(self, items, offsets):
        return (items.sum() + offsets).float()[None]


# Examples that the server's contiguous int64 inputs do not fit.
OTHER_EXAMPLES = {
    r"input_handles\[1\]: unmatched dtype": lambda items, offsets: (items[:2], offsets.int()),
    r"input_handles\[0\]: unmatched stride": lambda items, offsets: (items[::2], offsets),
}


@pytest.mark.release
def test_the_cpp_program_reproduces_python(device, tmp_path):
    """One test for both kinds of package, since the program takes long to build."""
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, f"-DTORCH_ROOT={Path(torch.__file__).parent}"], check=True
    )
    subprocess.run(["cmake", "--build", tmp_path, "--target", "serve"], check=True)
    assert "python" not in " ".join(
        re.findall(r"^\s*(\S+)", subprocess.getoutput(f"ldd {tmp_path}/serve"), re.M)
    )

    histories, request_times = hold_out(
        [*ratings.generate(5).users, [Rating(3, 2**60), Rating(0, 2**60 + 9)]]
    )
    for kind, refusals in REFUSED.items():
        model, serve = small(device, kind).eval(), [tmp_path / "serve", tmp_path / f"{kind}.pt2"]
        export.export(model, serve[1])
        for asked in ((histories, request_times), (histories[-1:], request_times[-1:])):
            arguments = [words(*request, timed=kind == "paper") for request in zip(*asked, strict=True)]
            lines = subprocess.check_output([*serve, *arguments], text=True).splitlines()
            got = torch.tensor(
                [[list(map(float, pair.split(":"))) for pair in line.split()] for line in lines]
            )
            want = model(*pack(*asked, device), last_only=True).cpu().topk(10)
            assert got[..., 0].tolist() == want.indices.tolist()
            torch.testing.assert_close(got[..., 1], want.values, rtol=1e-4, atol=1e-4)
        for history, message in refusals.items():
            refused = subprocess.run([*serve, history], capture_output=True, text=True)
            assert (refused.returncode, message in refused.stderr) == (1, True), history

    for message, change in OTHER_EXAMPLES.items():
        example = change(torch.arange(4, device=device), torch.tensor([0, 2], device=device))
        package = torch._inductor.aoti_compile_and_package(
            torch.export.export(Sum(), example),
            package_path=str(tmp_path / "other.pt2"),
            inductor_configs={"aot_inductor.metadata": {"items": "9"}},
        )
        refused = subprocess.run([tmp_path / "serve", package, "1 2"], capture_output=True, text=True)
        assert refused.returncode == 1 and re.search(message, refused.stderr), refused.stderr
