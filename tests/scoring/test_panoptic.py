"""Panoptic quality and AP, against torchmetrics and COCO's own code."""

import numpy as np
import pytest
import torch
from pycocotools import coco, cocoeval, mask
from torchmetrics.functional.detection import panoptic_quality

from kpconv.scoring.panoptic import PanopticTally, count_overlaps

NAMES, THINGS, VOID, POINTS = ["ground", "wall", "tree", "car"], ["tree", "car"], 9, 3001


def random_cloud(rng, void):
    """Runs of points are segments. Those found have other ends, and at times another class."""
    edges = np.sort(rng.integers(POINTS, size=30))
    classes = rng.choice([0, 1, 2, 3, VOID] if void else 4, len(edges) + 1)
    ids = np.searchsorted(edges, np.arange(POINTS))
    found = np.searchsorted(np.sort(edges + rng.integers(-60, 60, len(edges))), np.arange(POINTS))
    guesses = np.where(rng.random(len(classes)) < 0.2, rng.integers(4, size=len(classes)), classes)
    return np.c_[classes[ids], ids], np.c_[guesses[found] % 4, found], rng.random(len(classes))


def our_scores(clouds):
    tally = PanopticTally(NAMES, THINGS)
    for truth, found, scores in clouds:
        overlaps = count_overlaps(tally.segments(*truth.T), tally.segments(*found.T))
        tally.add(overlaps, dict(enumerate(scores)))
    return tally.scores()


@pytest.mark.parametrize("seed", range(3))
def test_panoptic_quality_is_that_of_torchmetrics(seed):
    rng = np.random.default_rng(seed)
    clouds = [random_cloud(rng, void=True) for _ in range(3)]
    truth, found = (torch.tensor(np.array([cloud[side] for cloud in clouds])) for side in (0, 1))
    sides = found, truth, {2, 3}, {0, 1}
    by_class = panoptic_quality(*sides, return_sq_and_rq=True, return_per_class=True)
    ours = our_scores(clouds)
    assert 0.1 < ours["pq"] < 0.9
    assert [ours[key] for key in ("pq", "sq", "rq")] == pytest.approx(by_class.mean(0).tolist())
    for name, expected in zip([*THINGS, *NAMES[:2]], by_class.tolist(), strict=True):
        assert list(ours["panoptic"][name].values())[:3] == pytest.approx(expected)
    assert ours["pq_things"] == pytest.approx(by_class[:2, 0].mean().item())


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_is_that_of_coco(seed):
    rng = np.random.default_rng(seed)
    clouds = [random_cloud(rng, void=False) for _ in range(3)]

    def segments_of(side):
        for image, cloud in enumerate(clouds):
            for label, number in np.unique(cloud[side][cloud[side][:, 0] >= 2], axis=0).tolist():
                points = (cloud[side][:, 1:] == number).astype(np.uint8)
                shape = {"segmentation": mask.encode(points), "area": points.sum(), "iscrowd": 0}
                names = {"id": 1 + 100 * image + number, "image_id": image, "category_id": label}
                yield shape | names | {"score": cloud[2][number]}

    truth = coco.COCO()
    truth.dataset = {
        "images": [{"id": image, "height": POINTS, "width": 1} for image in range(3)],
        "categories": [{"id": 2}, {"id": 3}],
        "annotations": list(segments_of(0)),
    }
    truth.createIndex()
    theirs = cocoeval.COCOeval(truth, truth.loadRes(list(segments_of(1))), "segm")
    theirs.params.iouThrs = [0.5 + 1e-9]
    theirs.evaluate()
    theirs.accumulate()
    assert 0.1 < (ours := our_scores(clouds)["ap50"]) < 0.9
    assert ours == pytest.approx(theirs.eval["precision"][0, :, :, 0, -1].mean())


def test_points_of_a_thing_with_no_id_are_void_in_the_truth_and_missed_if_found():
    truth = np.array([[2, 1]] * 10 + [[2, -1]] * 10)
    found = np.array([[2, 5]] * 8 + [[2, -1]] * 2 + [[2, 6]] * 10)
    tree = our_scores([(truth, found, np.ones(7))])["panoptic"]["tree"]
    assert tree == pytest.approx({"pq": 0.8, "sq": 0.8, "rq": 1, "ap50": 1})
