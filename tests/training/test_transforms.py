"""A user's transform of each crop, the fields that follow it, and the loader as a data set."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_matches, prepare_tiny
from torch.utils.data import DataLoader

import kpconv
from kpconv import Cloud, Config, ModelTrainer
from kpconv.datasets.simulator import CLASSES, simulate_survey
from kpconv.errors import DataError, ModelError, SettingsError
from kpconv.model.loading import build_network

STILL = {"augment_rotation": "none", "augment_scale": (1, 1), "augment_mirror": []}
STILL |= {"augment_noise": 0}
TURN = np.array([[0, 2, 0], [-2, 0, 0], [0, 0, 2]])
TOWARDS = np.array([15, 15, 40])


def scene(seed):
    """Each point has a vector to one place, and a length of 2."""
    tile = simulate_survey(seed, size=30, density=4)
    xyz = tile.xyz - tile.xyz.min(axis=0)
    fields = {"label": tile.fields["classification"], "to": TOWARDS - xyz}
    fields |= {"girth": np.full(len(xyz), 2.0)}
    return Cloud(
        xyz, fields | dict(zip(["nx", "ny", "nz"], np.eye(3)[[0] * len(xyz)].T, strict=True))
    )


SCENES = [scene(seed) for seed in range(3)]


def prepared(transform=None, val_transform=None, **changes):
    settings = SMALL | {"classes": CLASSES, "features": "one,normals", "epochs": 1}
    settings |= {"batch_fields": "to,girth", "vector_fields": "to", "length_fields": "girth"}
    settings |= {"batch_points": 2000, "neighbor_limits": [16] * 5, "crop_shape": "cylinder"}
    transforms = {"transform": transform, "val_transform": val_transform}
    return kpconv.prepare(Config(**settings | changes), SCENES[:2], SCENES[2:], **transforms)


def first_batch(transform=None, **changes):
    return next(iter(prepared(transform, **changes)[1]))


def turned(crop, rng):
    return Cloud(crop.xyz @ TURN, crop.fields)


def jittered(crop, rng):
    crop.xyz[:] += rng.normal(scale=0.05, size=crop.xyz.shape)
    return crop[rng.random(len(crop)) < 0.8]


def mixed(crop, rng):
    other = turned(crop.another(rng), rng)
    fields = {name: np.concatenate([v, other.fields[name]]) for name, v in crop.fields.items()}
    fields["is_other"] = np.arange(len(crop) + len(other)) >= len(crop)
    return Cloud(np.concatenate([crop.xyz, other.xyz]), fields)


def spread_of_targets(points, vectors):
    return float((points + vectors).std(dim=0).max())


def test_a_transform_that_changes_nothing_leaves_the_batches_as_they_were():
    def draws(crop, rng):
        rng.random(5)
        return Cloud(crop.xyz, crop.fields)

    settings = {"augment_slope": 0.3, "augment_density": 0.5}
    plain, same = first_batch(**settings), first_batch(draws, **settings)
    for name in ("features", "context", "labels", "cells"):
        assert getattr(plain, name).equal(getattr(same, name))
    assert all(map(torch.equal, plain.points, same.points))
    assert plain.fields["to"].equal(same.fields["to"])


def test_vectors_and_lengths_follow_our_augmentation():
    batch = first_batch(augment_scale=(1.5, 1.5), augment_rotation="all", augment_noise=0)
    count = batch.lengths[0][0]
    assert spread_of_targets(batch.points[0][:count], batch.fields["to"][:count]) < 1e-3
    assert_matches(batch.fields["girth"], torch.full([len(batch.features)], 3.0))


def test_what_a_transform_leaves_alone_follows_its_points():
    plain, batch = first_batch(**STILL), first_batch(turned, **STILL)
    turn = torch.tensor(TURN, dtype=torch.float32)
    assert_matches(batch.points[0], plain.points[0] @ turn)
    assert_matches(batch.points[3], plain.points[3] @ turn)  # the context
    assert_matches(batch.fields["to"], plain.fields["to"] @ turn)
    assert_matches(batch.fields["girth"], 2 * plain.fields["girth"])
    for features in (batch.features, batch.context):
        assert_matches(features[:, 1:], torch.tensor([0.0, 1, 0]).expand(len(features), 3))
    assert first_batch(jittered, **STILL).points[3].equal(plain.points[3])


def test_what_a_transform_changes_stands():
    def by_hand(crop, rng):
        crop.fields["to"][:] = 7
        crop.context.fields["normals"][:] = [0, 0, 1]
        return dataclasses.replace(crop, xyz=crop.xyz @ TURN)

    batch = first_batch(by_hand, **STILL)
    assert (batch.fields["to"] == 7).all() and (batch.context[:, 3] == 1).all()
    assert_matches(batch.points[3], first_batch(turned, **STILL).points[3])


@pytest.mark.parametrize("sampling", ["balanced", "potentials"])
def test_mixed_crops_keep_their_own_vectors_and_both_contexts(sampling):
    plain, batch = first_batch(sampling=sampling), first_batch(mixed, sampling=sampling)
    count = batch.lengths[0][0]
    is_other = batch.fields["is_other"]
    assert batch.labels[~is_other].equal(plain.labels)
    for part in (is_other[:count], ~is_other[:count]):
        points, vectors = batch.points[0][:count][part], batch.fields["to"][:count][part]
        assert spread_of_targets(points, vectors) < 0.01
    assert (batch.lengths[3] > plain.lengths[3]).all()


def test_two_views_are_two_items_that_are_augmented_apart():
    plain, batch = first_batch(), first_batch(lambda crop, rng: [crop, crop])
    assert batch.lengths[0].equal(plain.lengths[0].repeat_interleave(2))
    cells, points = (v.split(batch.lengths[0].tolist()) for v in (batch.cells, batch.points[0]))
    assert cells[0].equal(cells[1]) and (points[0] - points[1]).abs().max() > 1


def changing(**fields):
    return lambda crop, rng: Cloud(crop.xyz, crop.fields | {n: f(crop) for n, f in fields.items()})


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda crop, rng: None, "returned a NoneType"),
        (lambda crop, rng: Cloud(crop.xyz), "without the field 'label'"),
        (lambda crop, rng: crop[:0], "left no point"),
        (lambda crop, rng: Cloud(crop.xyz * np.nan, crop.fields), "not finite"),
        (changing(label=lambda crop: crop.fields["label"] / 2), "whole numbers whole"),
        (changing(index=lambda crop: crop.fields["index"] + 1), "where each point came from"),
    ],
)
def test_a_transforms_mistake_is_explained(transform, message):
    with pytest.raises(DataError, match=message):
        first_batch(transform)


def test_a_declared_field_must_be_there_and_of_its_kind():
    with pytest.raises(SettingsError, match="vector_fields names 'too'"):
        first_batch(vector_fields="too")
    with pytest.raises(DataError, match="three along the last axis"):
        first_batch(vector_fields="girth", length_fields=[])


def test_a_run_with_a_transform_resumes_exactly_and_only_with_it(cli, tmp_path):
    class Stop:
        def on_step(self, trainer, logs):
            if trainer.step == 6:
                trainer.stop()

    def train(out, transform, resumed=None, callbacks=()):
        config, *loaders = prepared(transform, epochs=2, val_steps=1, batch_points=1)
        trainer = ModelTrainer(build_network(config), config, resumed, out=out, callbacks=callbacks)
        trainer.train(*loaders)
        return trainer

    def both(crop, rng):
        return jittered(mixed(crop, rng), rng)

    straight, run = train(tmp_path / "straight", both).net, tmp_path / "run"
    assert train(run, both, callbacks=[Stop()]).step == 6
    with pytest.raises(ModelError, match="a transform of your own, both"):
        train(run, None, run)
    assert "from Python" in cli("train", "--resume", run, status=2).err
    assert "own_transform=null" in cli("train", "--config", run / "settings.yaml", status=2).err
    resumed = train(run, both, run).net
    assert all(map(torch.equal, resumed.state_dict().values(), straight.state_dict().values()))


def test_class_scores_are_never_validated_on_transformed_crops(tmp_path):
    config, _, validation = prepared(turned)
    assert next(iter(validation)).points[0].equal(next(iter(prepared()[2])).points[0])
    with pytest.raises(SettingsError, match="Leave val_transform out"):
        trainer = ModelTrainer(build_network(config), config, out=tmp_path)
        trainer.train(*prepared(turned, turned)[1:])


def fingerprints(batches):
    return [float(batch.points[0].double().abs().sum()) for batch in batches]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_each_batch_once_and_each_epoch_anew(survey, method):
    alone, shared = (prepare_tiny(survey, steps_per_epoch=3)[1] for _ in range(2))
    workers = DataLoader(shared, batch_size=None, num_workers=2, multiprocessing_context=method)
    epochs = [fingerprints(workers) for _ in range(2)]
    assert epochs == [fingerprints(alone) for _ in range(2)]
    assert len({*epochs[0], *epochs[1]}) == 2 * len(workers) == 6


def test_a_pickled_loader_goes_on_where_it_was():
    _, *loaders = prepared(jittered, sampling="potentials")
    for loader in loaders:
        list(loader)
        assert fingerprints(pickle.loads(pickle.dumps(loader))) == fingerprints(loader)
