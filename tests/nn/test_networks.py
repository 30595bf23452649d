import copy

import numpy as np
import pytest
import torch
from helpers import assert_matches, batch_of
from torch.nn.functional import cross_entropy

from kpconv import Batch, Config, ops
from kpconv.errors import SettingsError
from kpconv.model.loading import build_network, load_checkpoint, load_weights
from kpconv.model.original import our_name
from kpconv.nn import KPCNN, KPFCNN, KPConv, deformation_regularizer

EVERY_BLOCK = (
    "unary,simple,simple_deformable,resnetb,max_pool,resnetb_deformable,simple_strided,"
    "resnetb_strided,resnetb_deformable_strided,simple_deformable_strided"
)
SEGMENTER = Config(
    classes=list("abc"),
    width=8,
    cell_size=0.03,
    architecture=EVERY_BLOCK + ",nearest_upsample,unary" * 5,
)
CLASSIFIER = SEGMENTER.replace(
    task="classification", architecture=EVERY_BLOCK + ",global_average", modulated=True
)


def clouds(count, points=150):
    return list(np.random.default_rng(0).random((count, points, 3)) * [1, 1, 0.2])


@pytest.mark.parametrize("config", [SEGMENTER, CLASSIFIER, SEGMENTER.replace(batch_norm=False)])
def test_every_block_trains_alike_on_both_back_ends(config):
    net, batch, results = build_network(config), batch_of(clouds(12), config), []
    for name in ("fused", "reference"):
        with ops.use_backend(name):
            logits = net(batch)
            loss = logits.square().mean() + deformation_regularizer(net)
        gradients = torch.autograd.grad(loss, list(net.parameters()))
        results.append((logits, torch.cat([gradient.flatten() for gradient in gradients])))
    assert results[0][0].shape == (12 if config is CLASSIFIER else 1800, 3)
    assert_matches(results[0][0], results[1][0])
    assert_matches(results[0][1], results[1][1], 1e-2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("points", [1, 3])
def test_a_level_may_hold_one_point(training, points):
    batch = batch_of([clouds(1, points)[0] / 10], SEGMENTER)
    assert len(batch.points[-1]) == 1
    logits = KPFCNN(SEGMENTER).train(training)(batch)
    assert logits.shape == (points, 3)
    assert logits.isfinite().all()


@pytest.mark.parametrize("config", [SEGMENTER, CLASSIFIER])
def test_an_items_logits_do_not_depend_on_its_batch(config):
    net, items = build_network(config), clouds(32, 60)
    for _ in range(20):  # so that the norms' statistics make the output depend on the input
        net(batch_of(items, config))
    net.eval()
    alone, by_twelve, together = (
        torch.cat([net(batch_of(items[i : i + size], config)) for i in range(0, 32, size)])
        for size in (1, 12, 32)
    )
    assert alone.std(dim=0).min() > 1e-3
    assert_matches(by_twelve, alone, 1e-5)
    assert_matches(together, alone, 1e-5)


def test_the_standard_network_has_the_published_size():
    blocks = ["simple", "resnetb"] + ["resnetb_strided", "resnetb", "resnetb"] * 4
    config = Config(
        network="kpconv",
        classes=list("ab"),
        width=128,
        architecture=blocks + ["nearest_upsample", "unary"] * 4,
    )
    assert sum(p.numel() for p in KPFCNN(config).parameters()) == pytest.approx(24.4e6, rel=0.01)


def test_the_regularizer_is_finite_at_zero_distance_and_skips_lone_queries():
    layer = KPConv(1, 2, radius=1, deformable=True)
    layer.kernel_points.zero_()
    layer.offset_conv.weights.data.zero_()
    points, table = torch.zeros(2, 3), torch.tensor([[0], [1]])
    layer(torch.ones(1, 1), points, points[:1], table)
    regularizer = deformation_regularizer(layer)
    regularizer.backward()
    # One of two queries counts; each of its points lies on 14 others.
    assert regularizer.item() == pytest.approx(14 * 1.2**2 / 2)
    assert not layer.offset_bias.grad.any()
    assert copy.deepcopy(layer).deformation is None


@pytest.mark.parametrize(
    ("network", "architecture", "message"),
    [
        (KPFCNN, "simple,resnetb_strided", "needs a nearest_upsample"),
        (KPFCNN, "nearest_upsample,resnetb_strided", "upsamples more often"),
        (KPCNN, "simple", "must end in global_average"),
    ],
)
def test_an_architecture_that_cannot_work_is_refused(network, architecture, message):
    with pytest.raises(SettingsError, match=message):
        network(SEGMENTER.replace(architecture=architecture))


@pytest.mark.parametrize("backend", ["fused", "reference"])
@pytest.mark.parametrize(
    ("name", "tolerance"), [("s3dis_rigid", 1e-2), ("s3dis_deformable", 1e-2), ("modelnet40", 3e-2)]
)
def test_the_originals_checkpoints_give_their_stored_results(real_data, backend, name, tolerance):
    run = real_data / "reference/logs" / name
    stored = {key: torch.from_numpy(value) for key, value in np.load(run / "batch.npz").items()}
    levels = {
        part: [stored[key] for level in range(5) if (key := f"{part}.{level}") in stored]
        for part in ("points", "lengths", "neighbors", "pools", "upsamples")
    }
    batch, checkpoint = Batch(features=stored["features"], **levels), load_checkpoint(run)
    net = load_weights(build_network(checkpoint.config), checkpoint)

    with ops.use_backend(backend):
        assert_matches(net.eval()(batch), stored["eval_logits"])
        loss, regularizer = (
            cross_entropy(net.train()(batch), stored["labels"]),
            deformation_regularizer(net),
        )
    (loss + regularizer).backward()

    torch.testing.assert_close(loss, stored["train_loss"], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(regularizer, stored["train_regularizer"], rtol=1e-4, atol=1e-6)
    keys = [key for key in stored if key.startswith("grad.")]
    ours = torch.cat(
        [net.get_parameter(our_name(k[5:], checkpoint.config)).grad.flatten() for k in keys]
    )
    theirs = torch.cat([stored[key].flatten() for key in keys])
    assert (ours - theirs).norm() <= tolerance * theirs.norm()
