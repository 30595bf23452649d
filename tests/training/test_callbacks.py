"""Callbacks, named terms, one's own optimiser, averaged weights and the choice of the best."""

import copy
import json

import numpy as np
import pytest
import torch
from helpers import assert_matches, prepare_tiny
from torch.nn import functional

from kpconv import ModelTrainer, load_model
from kpconv.errors import ModelError, SettingsError
from kpconv.model.loading import build_network, load_checkpoint

QUICK = {"epochs": 2, "val_steps": 1, "batch_points": 900, "neighbor_limits": [16] * 3}


class Listener:
    def __init__(self, stop_at=None):
        self.events, self.steps, self.epochs, self.stop_at = [], [], [], stop_at

    def on_start(self, trainer):
        self.events.append(("start", trainer.step))

    def on_step(self, trainer, logs):
        self.steps.append(logs)
        if trainer.step == self.stop_at:
            trainer.stop()

    def on_epoch(self, trainer, logs):
        self.events.append((trainer.epoch, trainer.step))
        self.epochs.append(logs)

    def on_end(self, trainer):
        self.events.append(("end", trainer.step))


@pytest.fixture
def train(survey, tmp_path):
    def run(out="run", resume=False, optimizer=None, settings=None, **options):
        config, *loaders = prepare_tiny(survey, **QUICK | (settings or {}))
        net, out = build_network(config), tmp_path / out
        options |= {"out": out, "optimizer": optimizer and optimizer(net.parameters())}
        trainer = ModelTrainer(net, config, out if resume else None, **options)
        trainer.train(*loaders)
        return trainer

    return run


def flat(net):
    return torch.cat([weights.detach().flatten().float() for weights in net.state_dict().values()])


def two_terms(logits, batch):
    labels = functional.cross_entropy(logits, batch.labels, ignore_index=-1)
    return {"labels": labels, "small": 0.1 * logits.square().mean()}


def test_a_callback_hears_what_the_logs_hold_and_changes_nothing(train):
    run = train(callbacks=[heard := Listener()])
    assert heard.events == [("start", 0), (1, 4), (2, 8), ("end", 8)]
    losses, ious = (
        np.loadtxt(run.out / "training.txt", skiprows=1),
        np.loadtxt(run.out / "val_IoUs.txt"),
    )
    assert [logs["loss"] for logs in heard.steps] == pytest.approx(losses[:, 2], abs=1e-3)
    assert [logs["validation/miou"] for logs in heard.epochs] == pytest.approx(
        ious.mean(1), abs=1e-3
    )
    assert flat(run.net).equal(flat(train("plain").net))


def test_named_terms_add_up_to_the_loss_and_are_logged(train):
    run = train(loss=two_terms, callbacks=[heard := Listener()], settings={"accumulate": 2})
    lines = list(map(json.loads, (run.out / "loss_terms.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == list(range(1, 9))
    for logs, line in zip(heard.steps, lines, strict=True):
        assert logs["loss"] == pytest.approx(logs["loss/labels"] + logs["loss/small"], rel=1e-5)
        assert line["terms"] == {"labels": logs["loss/labels"], "small": logs["loss/small"]}


def test_an_extra_loss_is_added_to_ours(train):
    sgd, plain, more = {"optimizer": "sgd", "label_smoothing": 0.1}, Listener(), Listener()
    train("plain", callbacks=[plain], settings=sgd)
    train(extra_loss=lambda logits, batch: 0 * logits.sum() + 3, callbacks=[more], settings=sgd)
    ours = [logs["loss"] for logs in plain.steps]
    assert [logs["loss/classes"] for logs in more.steps] == pytest.approx(ours, rel=1e-3)
    assert [logs["loss"] - 3 for logs in more.steps] == pytest.approx(ours, rel=1e-3)
    with pytest.raises(ModelError, match="trained with an extra_loss"):
        train(resume=True, loss=two_terms, settings=sgd)


def test_an_own_optimizer_is_scheduled_from_its_own_rate(train):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)

    ours = train("ours", settings={"optimizer": "sgd", "learning_rate": 0.05})
    assert_matches(flat(train(optimizer=sgd).net), flat(ours.net), 1e-3)


class Counter:
    total = 0.0

    def on_step(self, trainer, logs):
        self.total += np.float64(logs["loss"])

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_a_run_with_all_of_these_resumes_exactly_and_only_with_them(train, cli):
    own = {"optimizer": torch.optim.RAdam, "loss": two_terms, "settings": {"average_weights": 0.9}}
    straight = train("straight", callbacks=[whole := Counter()], **own)
    run = train(callbacks=[Counter(), Listener(stop_at=6)], **own).out
    with pytest.raises(ModelError, match="were WeightAverage, Counter, and are now WeightAverage"):
        train(resume=True, **own)
    with pytest.raises(ModelError, match="an optimiser of your own, RAdam"):
        train(resume=True, **own | {"optimizer": None})
    assert "from Python" in cli("train", "--resume", run, status=2).err
    resumed = train(resume=True, callbacks=[counter := Counter()], **own)
    assert flat(resumed.net).equal(flat(straight.net)) and counter.total == whole.total
    assert (run / "loss_terms.jsonl").read_text() == (straight.out / "loss_terms.jsonl").read_text()


def test_the_average_is_what_is_saved_and_the_steps_do_not_feel_it(train):
    class ByHand:
        def on_start(self, trainer):
            self.average = flat(trainer.net)

        def on_step(self, trainer, logs):
            self.last = flat(trainer.net)
            self.average = self.average.lerp(
                self.last, 1 - min(0.3, trainer.step / (trainer.step + 9))
            )

    run = train(callbacks=[mine := ByHand()], settings={"average_weights": 0.3})
    assert mine.last.equal(flat(train("plain").net)) and not mine.last.equal(flat(run.net))
    assert_matches(flat(run.net), mine.average, 1e-6)
    assert flat(load_model(run.out / "checkpoints/current_chkp.tar")[0]).equal(flat(run.net))


@pytest.mark.parametrize(("best_by", "epoch"), [("mine", 3), ("-mine", 2)])
def test_a_metric_of_ones_own_chooses_the_best(train, best_by, epoch):
    class Metric:
        def on_epoch(self, trainer, logs):
            logs["mine"] = [np.nan, 1, 3, 2][trainer.epoch - 1]

    settings = {"best_by": best_by, "epochs": 4, "steps_per_epoch": 1, "val_steps": 1}
    assert load_checkpoint(train(callbacks=[Metric()], settings=settings).out).epoch == epoch


class Unsaveable(Counter):
    def state_dict(self):
        return {"self": copy.copy(self)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [print]}, "print is no callback"),
        ({"callbacks": [Listener]}, "Listener is no callback"),
        ({"callbacks": [Unsaveable()]}, "Unsaveable cannot go into a checkpoint"),
        ({"optimizer": lambda _: "adam"}, "must be one of torch's"),
        ({"optimizer": lambda _: torch.optim.SGD([torch.ones(1)])}, "not the network's"),
        ({"loss": two_terms, "extra_loss": two_terms}, "from one of the two"),
        ({"loss": lambda logits, batch: {"each": logits}}, "tensor of one number"),
        ({"settings": {"best_by": "miou"}}, "not among the epoch's logs: validation/miou"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_run(train, tmp_path, options, message):
    with pytest.raises((SettingsError, ModelError), match=message):
        train(**options)
    assert not (tmp_path / "run").exists()


def test_an_own_optimizers_rate_is_what_is_logged_and_recorded(train):
    used, listener = [], Listener()

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, lr=0.003)
        made.register_step_pre_hook(lambda self, *_: used.append(self.param_groups[0]["lr"]))
        return made

    trainer = train(optimizer=optimizer, callbacks=[listener])
    assert [logs["learning_rate"] for logs in listener.steps] == used
    assert trainer.config.own_optimizer == "SGD at 0.003"
