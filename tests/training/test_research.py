"""What a researcher brings: a loss, fields, a head, data and a loop of their own."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, assert_matches, prepare_tiny, python
from torch.nn import functional

import kpconv
from kpconv import Cloud, Config, ModelTrainer, Predictor
from kpconv.cli.scripts import score_models
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.errors import DataError, ModelError, SettingsError
from kpconv.model.loading import build_network, load_checkpoint
from kpconv.model.settings_file import write_settings
from kpconv.nn import KPCNN, KPFCNN
from kpconv.tasks import task_for


def cross_entropy(logits, batch):
    return functional.cross_entropy(logits, batch.labels, ignore_index=-1)


def weights_of(run):
    return torch.cat([w.flatten().float() for w in load_checkpoint(run, True).weights.values()])


def test_an_own_loss_trains_and_logs_as_ours_does_and_resumes(survey, tmp_path, cli):
    def train(out, epochs, resumed=None, **options):
        settings = {"optimizer": "sgd", "tenfold_decay_epochs": 9, "warmup": 0}
        config, *loaders = prepare_tiny(survey, epochs=epochs, class_weights="none", **settings)
        ModelTrainer(build_network(config), config, resumed, out=out, **options).train(*loaders)
        return np.loadtxt(out / "training.txt", skiprows=1)[:, :5]

    ours, run = train(tmp_path / "ours", 2), tmp_path / "own"
    train(run, 1, loss=cross_entropy)
    with pytest.raises(ModelError, match="loss of your own, cross_entropy"):
        train(run, 2, run)
    assert "from Python" in cli("train", "--resume", run, status=2).err
    np.testing.assert_allclose(train(run, 2, run, loss=cross_entropy), ours, atol=2e-3)
    assert_matches(weights_of(run), weights_of(tmp_path / "ours"), 1e-3)
    assert np.loadtxt(run / "val_IoUs.txt").shape == (2, len(CLASSES))


@pytest.mark.slow
def test_two_ranks_average_an_own_loss(survey):
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    lines = python(*launch, ROOT / "tests/two_ranks.py", survey, "own").stdout.splitlines()
    assert len(lines) == 2
    for result in map(json.loads, lines):
        np.testing.assert_allclose(result["weights"], result["weights_alone"], atol=1e-4)


def built_in_loss(logits, labels, **settings):
    config = Config(classes=list("abcd"), class_weights="none", **settings)
    loss = task_for(config).loss(np.ones(4), torch.device("cpu"))
    batch = kpconv.Batch(logits, [], [], [], [], [], labels)
    return loss.sums(logits, batch)[0] / loss.totals(batch)[0]


def test_smoothing_focal_and_lovasz_are_the_published_losses():
    torch.manual_seed(0)
    logits, labels = torch.randn(60, 4), torch.randint(-1, 3, (60,))
    smooth = functional.cross_entropy(logits, labels, ignore_index=-1, label_smoothing=0.2)
    assert_matches(built_in_loss(logits, labels, label_smoothing=0.2), smooth)
    p = logits[labels >= 0].softmax(dim=1).gather(1, labels[labels >= 0, None])
    assert_matches(built_in_loss(logits, labels, focal_gamma=2), (-((1 - p) ** 2) * p.log()).mean())

    # For certain answers, the Lovasz loss is one minus the IoU.
    found, certain = logits.argmax(dim=1), 30 * functional.one_hot(logits.argmax(dim=1)).float()
    pairs = [((found == c) & (labels >= 0), labels == c) for c in range(3)]
    miou = np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])
    added = built_in_loss(certain, labels, lovasz_weight=2) - built_in_loss(certain, labels)
    assert added == pytest.approx(2 * (1 - miou), abs=1e-4)
    every = {"label_smoothing": 0.1, "focal_gamma": 0.5, "lovasz_weight": 1}
    built_in_loss(certain.requires_grad_(), found, **every).backward()
    assert certain.grad.isfinite().all()


def test_a_loss_that_would_be_lost_is_named(tmp_path):
    config = Config(**TINY, classes=CLASSES)
    net = KPFCNN(config)
    with pytest.raises(SettingsError, match="weights of its own"):
        ModelTrainer(net, config, out=tmp_path, loss=torch.nn.Linear(1, 1))
    with pytest.raises(SettingsError, match="needs a loss"):
        ModelTrainer(KPFCNN(config, outputs=2), config, out=tmp_path)


def test_a_cell_has_the_mean_of_floats_and_the_commonest_of_integers():
    xyz = np.array([[0.1, 0, 0], [0.2, 0, 0], [0.3, 0, 0], [5.1, 0, 0], [5.2, 0, 0]])
    fields = {
        "width": np.array([1.0, 2, 6, np.nan, 7]),
        "instance": np.array([2**40 + 1, 5, 2**40 + 1, 9, 8]),
        "offset": np.arange(20, dtype=np.float32).reshape(5, 2, 2),
        "edge": np.array([True, False, True, False, False]),
    }
    config = Config(**TINY, batch_fields=list(fields))
    batch = kpconv.make_batch([Cloud(xyz, fields)] * 2, config).to("cpu")
    assert batch.fields["width"].tolist() == [3, 7] * 2
    assert batch.fields["instance"].tolist() == [2**40 + 1, 8] * 2
    assert batch.fields["offset"][:2].tolist() == [[[4, 5], [6, 7]], [[14, 15], [16, 17]]]
    assert batch.fields["edge"].tolist() == [True, False] * 2
    assert batch.labels.tolist() == [-1] * 4


class Lazy:
    """Makes each cloud anew, with no labels, a target and a field of three channels."""

    def __init__(self, *seeds):
        self.seeds = seeds

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, number):
        xyz = simulate_survey(self.seeds[number], size=30, density=4).xyz
        wave = np.sin(xyz[:, 0] / 3)
        signal = np.column_stack([1e4 + 1e3 * xyz[:, 1] % 7, 1e-3 * wave, 0 * wave])
        return Cloud(xyz, {"target": wave, "signal": signal})


def test_a_regression_on_lazy_clouds_is_judged_by_its_loss(tmp_path, cli):
    def loss(outputs, batch):
        return functional.mse_loss(outputs[:, 0], batch.fields["target"])

    length = {"epochs": 3, "steps_per_epoch": 25, "augment_density": 0.5}
    config = Config(**TINY | length, batch_fields="target", features="one,signal")
    config, training, validation = kpconv.prepare(config, train=Lazy(0, 1), val=Lazy(2))
    assert (config.features, config.classes) == (["one", "signal*3"], {})
    batch = next(iter(training))
    assert np.corrcoef(batch.features[:, 2], batch.fields["target"])[0, 1] > 0.999
    assert 0.5 < batch.features[:, 2].std() < 2

    trainer = ModelTrainer(KPFCNN(config, outputs=1), config, out=tmp_path / "run", loss=loss)
    scores, losses = trainer.train(training, validation), np.loadtxt(trainer.out / "val_loss.txt")
    assert (scores.miou, scores.details["loss"]) == (None, pytest.approx(losses[-1], rel=1e-4))
    assert load_checkpoint(trainer.out).epoch == losses.argmin() + 1

    cloud, predictor = Lazy(3)[0], Predictor(trainer.out)
    found = predictor.outputs(Cloud(cloud.xyz, {"signal": cloud.fields["signal"]}))
    assert np.mean((found[:, 0] - cloud.fields["target"]) ** 2) < 0.1
    with pytest.raises(ModelError, match="no class scores"):
        predictor.predict(cloud)
    cli("report", trainer.out, "--out", tmp_path / "r.html")
    assert "lowest validation loss" in (tmp_path / "r.html").read_text()


def test_a_network_of_ones_own_may_return_anything_to_its_loss(survey, tile, tmp_path):
    class TwoHeads(KPFCNN):
        def forward(self, batch):
            return {"embedding": self.embed(batch)}

    def pull_together(outputs, batch):
        first = outputs["embedding"][batch.fields["return_number"] == 1]
        return first.var(dim=0).mean()

    config, *loaders = prepare_tiny(survey, batch_fields="return_number")
    trainer = ModelTrainer(TwoHeads(config), config, out=tmp_path, loss=pull_together)
    assert trainer.train(*loaders).details["loss"] > 0
    predictor = Predictor(tmp_path, net=TwoHeads(config))
    assert_matches(predictor.outputs(tile)["embedding"], predictor.embed(tile))
    with pytest.raises(ModelError, match=r"a dict of 'embedding'.*under 'logits'"):
        predictor.predict(tile)


def test_clouds_give_the_batches_of_their_files_and_changes_are_seen(survey):
    train, val = (
        [*map(kpconv.read_cloud, sorted(survey.glob(f"{s}/*")))] for s in ("train", "val")
    )
    config = Config(**TINY, classes=CLASSES)
    of_clouds, of_files = kpconv.prepare(config, train, val)[1], prepare_tiny(survey)[1]
    assert_matches(next(iter(of_clouds)).features, next(iter(of_files)).features, 0)
    train[0].fields["classification"][:5000] = 0
    changed = kpconv.prepare(config, train, val)[1]
    assert changed.clouds.class_points.sum() == of_files.clouds.class_points.sum() - 5000
    assert len(kpconv.prepare(config, train)[2].sources) == 2  # a strip of each

    for mistake, message in [
        ({"train": train, "val": train[1:]}, "val_0 and train_1 are the same"),
        ({"train": train[0]}, "sequence of Clouds"),
        ({"train": [train[0].xyz]}, r"train\[0\] is a ndarray"),
    ]:
        with pytest.raises(DataError, match=message):
            kpconv.prepare(config, **mistake)
    with pytest.raises(DataError, match=r"lacks the field 'girth'.*It has: .*intensity"):
        kpconv.prepare(config.replace(batch_fields="girth"), train, val)


def test_shapes_come_from_clouds_too():
    rng = np.random.default_rng(0)
    shapes = [Cloud(rng.random((200, 3)), {"label": np.full(200, n % 2)}) for n in range(10)]
    config, training, validation = kpconv.prepare(Config(task="classification"), train=shapes)
    assert (len(training.sources), len(validation.sources)) == (8, 2)
    batch = kpconv.make_batch(shapes[:3], config)
    assert KPCNN(config, outputs=5)(batch).shape == (3, 5)


@pytest.mark.parametrize("settings", [{"cell_size": 0.5}, TINY], ids=["tiles", "windows"])
def test_a_saved_network_predicts_and_embeds(tile, tmp_path, settings):
    config = Config(**settings | {"crop_radius": 99}, classes=CLASSES, features="one,returns")
    config = config.replace(neighbor_limits=[12] * config.levels)
    net, batch = build_network(config).eval(), kpconv.make_batch([tile], config)
    assert_matches(net.head(net.embed(batch)), net(batch))
    kpconv.save_model(torch.nn.DataParallel(net), config, tmp_path / "mine.tar")

    tile.xyz[0] = np.nan
    predictor = Predictor(tmp_path / "mine.tar")
    features, result = predictor.embed(tile), predictor.predict(tile)
    assert features.shape == (len(tile), config.width) and np.isnan(features[0]).all()
    assert_matches(net.head(torch.tensor(features[1:])).softmax(1), result.probabilities[1:], 1e-2)
    with pytest.raises(ModelError, match="cell_size"):
        kpconv.save_model(net, config.replace(cell_size=1), tmp_path / "other.tar")


def test_a_loaded_model_and_a_batch_give_each_point_its_class(trained, tile):
    net, config = kpconv.load_model(trained)
    assert not net.training and config == Predictor(trained).config
    tile.xyz[0] = np.nan
    batch = kpconv.make_batch([tile, tile[1:900]], config)
    first, second = batch.inverse.split([len(tile), 899])
    assert first[0] == -1 and first.max() < batch.lengths[0][0] == second.min()
    offsets = batch.points[0][first[1:]].numpy() - tile.xyz[1:]
    assert np.abs(offsets - offsets.mean(axis=0)).max() < config.cell_size
    codes = np.ravel(list(CLASSES.values()))[net(batch)[first[1:]].argmax(dim=1)]
    assert (codes == Predictor(trained).predict(tile).labels[1:]).mean() > 0.95


class Wrapper(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.before, self.inner = torch.nn.Linear(1, 1), KPFCNN(config)

    def forward(self, batch):
        return self.inner(batch)


def test_fine_tuning_finds_our_weights_inside_a_wrapper_on_either_side(trained, tmp_path):
    old, config = kpconv.load_model(trained)
    turned = config.replace(classes=dict(reversed(config.classes.items())))
    ModelTrainer(wrapper := Wrapper(turned), turned, trained, finetune=True, out=tmp_path / "a")
    assert wrapper.inner.head[2].weight.equal(old.head[2].weight.flip(0))
    kpconv.save_model(wrapper, turned, tmp_path / "wrapped.tar")
    ModelTrainer(net := KPFCNN(config), config, tmp_path / "wrapped.tar", True, out=tmp_path / "b")
    assert all(map(torch.equal, net.state_dict().values(), old.state_dict().values()))


@pytest.mark.slow
def test_only_runs_that_differ_in_their_seed_are_averaged(cli, trained, tmp_path):
    def copy(name, **changes):
        run, old = shutil.copytree(trained, tmp_path / name), load_checkpoint(trained)
        new = dataclasses.replace(old, config=old.config.replace(**changes))
        new.save(run / "checkpoints/best_chkp.tar")
        write_settings(run / "settings.yaml", new.config)
        return run

    runs = [copy("a"), copy("b", seed=1, tensorboard=True), copy("c", tag="<b>dice")]
    arguments = *runs, "--no-ply", "--out", tmp_path / "test"
    result = cli(*arguments, "--json", program=score_models).json
    assert result["differences"] == {"seed": [0, 1, 0], "tag": [None, None, "<b>dice"]}
    assert [group["runs"] for group in result["groups"]] == [["a", "b"], ["c"]]
    assert result["mean"] is None and result["groups"][0]["deviation"]["miou"] == 0
    said = cli(*arguments, program=score_models).out
    assert "over 2 runs" in said and "over 3" not in said and "<b>dice" in said
    cli("report", *runs, "--no-mistakes", "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;dice" in page and "a, b differ only in their seed" in page
