import numpy as np
import pytest
from sklearn import metrics

from kpconv import Config, Scores
from kpconv.metrics import RunningVotes, confusion_matrix, rescale
from kpconv.tasks import task_for
from kpconv.tasks.task import iou_line


def test_scores_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    truth, predicted = rng.choice([-1, 0, 1, 3], 500), rng.integers(0, 5, 500)
    scores = Scores(list("abcde"), confusion_matrix(truth, predicted, 5))
    pair, present = (truth[truth >= 0], predicted[truth >= 0]), [0, 1, 3]

    np.testing.assert_array_equal(
        scores.confusion, metrics.confusion_matrix(*pair, labels=range(5))
    )
    assert scores.miou == pytest.approx(
        metrics.jaccard_score(*pair, labels=present, average="macro")
    )
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(*pair))
    assert scores.mean_accuracy == pytest.approx(
        metrics.recall_score(*pair, labels=present, average="macro")
    )
    assert [name for name, iou in scores.iou.items() if iou is None] == ["c", "e"]


@pytest.mark.parametrize(("labels", "miou"), [([], None), ([1], 1.0)])
def test_no_points_or_one_give_a_valid_matrix(labels, miou):
    labels = np.array(labels, int)
    scores = Scores(["a", "b"], confusion_matrix(labels, labels, 2))
    assert (scores.confusion.shape, scores.miou, scores.accuracy) == ((2, 2), miou, miou)


def test_a_label_out_of_range_is_named():
    with pytest.raises(ValueError, match="truth has the label 2"):
        confusion_matrix(np.array([2]), np.array([0]), 2)


def test_rows_are_rescaled_to_the_true_counts():
    rescaled = rescale(Scores(["a", "b"], np.array([[3, 1], [0, 0]])), np.array([100, 7])).confusion
    assert rescaled.tolist() == [[75, 25], [0, 0]]


def test_the_log_gives_an_absent_class_the_mean():
    assert iou_line({"a": 0.2, "b": None, "c": 0.6}) == "0.200 0.400 0.600"


def test_votes_are_a_moving_average():
    votes = RunningVotes([3], classes=2)
    votes.add(0, np.array([2]), np.array([[1.0, 0.0]]))
    votes.add(0, np.array([2]), np.array([[0.0, 1.0]]))
    rows, values = votes.results()[0]
    assert rows.tolist() == [2]
    np.testing.assert_allclose(values, [[0.95 * 0.05, 0.05]], rtol=1e-6)


def test_parts_are_scored_by_shape_within_its_category():
    categories = {"table": ["top", "leg", "drawer"], "mug": ["cup", "handle"]}
    parts = [*categories["table"], *categories["mug"]]
    task = task_for(Config(task="part_segmentation", classes=parts, categories=categories))
    tally = task.tally_type(task.config)
    tally.add(np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1]))  # 1/2, 2/3, and 1 for no drawer
    tally.add(np.array([3, 4]), np.array([3, 4]))
    tally.add(np.array([3, 4]), np.array([4, 3]))
    table = (1 / 2 + 2 / 3 + 1) / 3

    assert tally.scores().details["instance_miou"] == pytest.approx((table + 1 + 0) / 3)
    assert tally.scores().details["category_miou"] == pytest.approx((table + 0.5) / 2)
    probabilities = np.array([[0.1, 0.2, 0.0, 0.7, 0.0]])
    assert task.decide(probabilities, truth=np.array([0])).tolist() == [1]
    assert task.decide(probabilities, truth=np.array([-1])).tolist() == [3]
