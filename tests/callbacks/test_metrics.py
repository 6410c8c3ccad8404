"""Score, ConfusionMatrix and WorstExamples, against scikit-learn and NumPy."""

import dataclasses
import json
import math
from collections import namedtuple
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from flowtrain import ParamRestore, Weighted
from flowtrain.callbacks import (
    ConfusionMatrix,
    EarlyStopping,
    Inferencer,
    InferenceRunner,
    MaxSaver,
    MinSaver,
    Monitor,
    PeriodicTrigger,
    SavePredictions,
    Score,
    StatMonitorParamSetter,
    WorstExamples,
)
from tests.helpers import arrays, first_weights, flow, injected, linear, numpy_loss, trained

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(50, 4)).astype(np.float32), RNG.integers(0, 4, 50)
LOGIT, YES = LOGITS[:, 0], LABELS % 2
WIDE = LOGITS.astype(float)
TAGS = RNG.integers(0, 2, (50, 4))


def scored(inferencer, outputs, labels):
    inferencer.reset()
    for start in range(0, len(labels), 7):
        rows = slice(start, start + 7)
        inferencer.update(outputs[rows], {}, {"label": labels[rows]})
    return {name.removeprefix("validation_"): x for name, x in inferencer.result().items()}


class Media(Monitor):
    def __init__(self):
        self.images, self.texts = {}, {}

    def process_image(self, name, step, image):
        self.images[name, step] = image

    def process_text(self, name, step, text):
        self.texts[name, step] = text


def warnings():
    return [line for line in Path("run/log.log").read_text().splitlines() if "WARNING" in line]


@pytest.mark.parametrize(
    ("fn", "options", "outputs", "labels", "given"),
    [
        (metrics.matthews_corrcoef, {}, LOGITS, LABELS, LOGITS.argmax(-1)),
        (metrics.cohen_kappa_score, {}, LOGITS, LABELS[:, None], LOGITS.argmax(-1)),
        (metrics.f1_score, {"average": "macro"}, LOGITS.argmax(-1), LABELS, LOGITS.argmax(-1)),
        (metrics.f1_score, {}, LOGITS[:, :1], YES.astype(np.float32), LOGIT > 0),
        (metrics.f1_score, {"average": "macro"}, LOGITS, TAGS, LOGITS > 0),
        (metrics.roc_auc_score, {}, LOGIT, YES, LOGIT),
        (metrics.roc_auc_score, {}, 7 * LOGITS[:, :2], YES, WIDE[:, 1] - WIDE[:, 0]),
        (metrics.roc_auc_score, {"multi_class": "ovr"}, LOGITS, LABELS, special.softmax(WIDE, -1)),
        (metrics.log_loss, {}, LOGITS, LABELS, special.softmax(WIDE, -1)),
        (metrics.brier_score_loss, {}, LOGIT, YES, special.expit(WIDE[:, 0])),
        (metrics.mean_squared_error, {}, LOGITS[:, :1], LABELS, WIDE[:, 0]),
        (metrics.r2_score, {}, LOGITS, WIDE[::-1], WIDE),
        (metrics.mean_squared_error, {}, LOGIT, YES, WIDE[:, 0]),
        (metrics.max_error, {}, LOGIT, YES, WIDE[:, 0]),
        (metrics.r2_score, {}, LOGITS, special.softmax(WIDE, -1), WIDE),
        (metrics.average_precision_score, {"pos_label": 0}, LOGIT, YES, -WIDE[:, 0]),
    ],
)
def test_a_score_gets_what_its_function_expects(fn, options, outputs, labels, given):
    score = Score(fn, **options)
    expected = fn(labels.squeeze(), given, **options)
    assert scored(score, outputs, labels) == {fn.__name__: pytest.approx(expected, abs=1e-12)}
    should_rise = not fn.__name__.endswith(("loss", "error"))
    assert score.higher_is_better == {f"validation_{fn.__name__}": should_rise}


def test_padding_partials_correlations_and_bfloat16():
    labels = np.where(RNG.random(50) < 0.3, -100, LABELS)
    score = Score(partial(metrics.f1_score, average="macro"), ignore=-100)
    logits = LOGITS.astype(jnp.bfloat16)
    expected = metrics.f1_score(
        labels[labels >= 0], logits[labels >= 0].astype(float).argmax(-1), average="macro"
    )
    assert scored(score, logits.reshape(10, 5, 4), labels.reshape(10, 5)) == {"f1_score": expected}
    found = scored(Score(stats.spearmanr, "rho", takes="outputs"), LOGIT, WIDE[:, 1])
    assert found == {"rho": pytest.approx(stats.spearmanr(LOGIT, WIDE[:, 1]).statistic)}


def test_a_users_function_is_not_given_logits_in_place_of_classes():
    def agreement(y_true, y_pred):
        return np.mean(y_true == y_pred)

    assert scored(Score(agreement), LOGIT, YES) == {"agreement": np.mean((LOGIT > 0) == YES)}
    assert scored(Score(agreement), LOGIT, LOGIT) == {"agreement": 1}  # a regression
    for labels in (2 * YES - 1, np.where(LABELS == 3, -100, YES)):
        with pytest.raises(ValueError, match="neither 0 nor 1"):
            scored(Score(agreement), LOGIT, labels)
    with pytest.raises(ValueError, match="one-hot"):
        scored(Score(agreement), LOGITS.reshape(10, 5, 4), np.eye(4)[LABELS].reshape(10, 5, 4))


def test_a_share_of_the_brier_score_explained_should_rise():
    def d2_brier_score(y_true, y_proba):
        return 0

    scored(score := Score(d2_brier_score), LOGIT, YES)
    assert score.higher_is_better == {"validation_d2_brier_score": True}


def test_missing_targets_named_outputs_and_a_squeezed_last_example():
    Outputs = namedtuple("Outputs", "features logits")
    score, targets = Score(metrics.r2_score, ignore=np.nan), np.where(YES, WIDE[:, 1], np.nan)
    score.update(Outputs(LOGITS[1:], LOGIT[1:]), {}, {"label": targets[1:]})
    score.update(Outputs(LOGITS[0], LOGIT[0]), {}, {"label": targets[:1]})
    expected = metrics.r2_score(WIDE[YES == 1, 1], WIDE[YES == 1, 0])
    assert score.result() == {"validation_r2_score": pytest.approx(expected)}


def test_what_looks_like_probabilities_must_be_declared():
    chances = special.expit(LOGIT)
    for from_logits, threshold in ((False, 0.5), (True, 0)):
        found = scored(Score(metrics.f1_score, from_logits=from_logits), chances, YES)
        assert found == {"f1_score": metrics.f1_score(YES, chances > threshold)}
    for outputs in (chances, np.stack([1 - chances, chances], -1)):
        with pytest.raises(ValueError, match="pass from_logits=False"):
            scored(Score(metrics.log_loss), outputs, YES)
    with pytest.raises(ValueError, match="pass from_logits=False"):
        scored(ConfusionMatrix(2), chances, YES)
    score = Score(metrics.f1_score)
    scored(score, LOGIT, YES)  # which shows that they are logits, whatever a later pass gives
    assert scored(score, chances, YES) == {"f1_score": metrics.f1_score(YES, chances > 0)}


@pytest.mark.parametrize(
    "make", [lambda: Score(metrics.accuracy_score), lambda: ConfusionMatrix(4)]
)
def test_nan_is_no_class_and_bad_labels_are_refused(make):
    broken = LOGITS.copy()
    broken[20, 2] = np.nan
    metric = make()
    assert all(map(math.isnan, scored(metric, broken, LABELS).values()))
    assert not any(map(math.isnan, scored(metric, LOGITS, LABELS).values()))
    for labels, message in [
        (LABELS + 1, "label 4, but the 4 classes are numbered from 0 to 3"),
        (LABELS - 1, "pass ignore=-1"),
        (LABELS + 0.5, "numbered from 0"),
        (np.eye(4)[LABELS], "one-hot"),
        (np.zeros((50, 3)), "last axis for the classes"),
        (LABELS.astype(str), "needs numbers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            scored(make(), LOGITS, labels)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Score(lambda y_true, y_pred: 0), "no name"),
        (lambda: Score(lambda y, p: 0, "auc"), 'takes="labels"'),
        (lambda: Score(metrics.f1_score, takes="label"), "Did you mean 'labels'"),
        (lambda: Score(metrics.f1_score, average=None), "one number"),
        (lambda: Score(metrics.log_loss, from_logits=False), "not probabilities"),
        (lambda: Score(metrics.log_loss, label="y"), "label="),
        (lambda: ConfusionMatrix(3), "3 classes, but the outputs tell 4 apart"),
        (lambda: ConfusionMatrix("cat"), "two or more names"),
    ],
)
def test_mistakes_name_their_fix(make, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        scored(make(), LOGITS, LABELS)


def test_segmentation_with_an_ignored_label_and_absent_classes():
    labels = RNG.choice([0, 1, 19, 255], (9, 6, 5)).astype(np.uint8)
    logits = RNG.normal(size=(9, 6, 5, 20))
    logits[..., 3:19] = -np.inf  # class 2 is only predicted, and these never occur
    matrix = ConfusionMatrix(20, ignore=255)
    found = scored(matrix, logits, labels)
    pair = labels[labels != 255], logits.argmax(-1)[labels != 255]
    np.testing.assert_array_equal(matrix.counts, metrics.confusion_matrix(*pair, labels=range(20)))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert found["mean_iou"] == pytest.approx(metrics.jaccard_score(*pair, average="macro"))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    each = metrics.precision_recall_fscore_support(
        *pair, labels=range(20), average=None, zero_division=np.nan
    )
    for name, expected in zip(["precision", "recall", "f1"], each, strict=False):
        np.testing.assert_allclose([found[f"{name}/{i}"] for i in range(20)], expected)


def test_a_run_logs_the_metrics_and_their_pictures():
    names, media = ["$\\nosuch$", "猫", "<b>"], Media()
    worst = WorstExamples(3, image=lambda batch: batch["x"].reshape(-1, 2, 2), classes=names)
    auroc = Score(metrics.roc_auc_score, multi_class="ovr")  # undefined on the first batch
    runner = InferenceRunner(flow(21, 2, seed=9), [ConfusionMatrix(names), auroc, worst])
    run = trained(runner, media, MaxSaver("validation_recall/猫"), max_epoch=1, devices=2)
    data = arrays(21, 9)
    logits = data["x"].astype(float) @ run.params["w"]
    expected = metrics.roc_auc_score(data["label"], special.softmax(logits, -1), multi_class="ovr")
    assert run.monitors.get_latest("validation_roc_auc_score") == pytest.approx(expected)
    order = np.argsort(-numpy_loss(logits, data["label"]))[:3]
    assert [example.position for example in worst.examples] == order.tolist()
    first = media.texts["validation_worst_loss", 4].split("\n\n")[0]
    assert f"predicted: {names[logits[order[0]].argmax()]}" in first
    assert f"label: {names[data['label'][order[0]]]}" in first
    assert all(name in media.texts["validation_confusion", 4] for name in names)
    assert set(media.images) == {
        (f"validation_{x}_picture", 4) for x in ("confusion", "worst_loss")
    }
    best = json.loads(Path("run/status.json").read_text())["best"]
    assert best["validation_accuracy"] == np.mean(logits.argmax(-1) == data["label"])
    assert len(best) == 4  # the figures of each class are quiet
    assert not warnings()


def test_scoring_other_weights_keeps_the_runs_own_predictions():
    matrix, data, weights = ConfusionMatrix(3), arrays(21, 9), first_weights()
    run = trained(InferenceRunner(flow(21, 8, seed=9), [SavePredictions(), matrix]), max_epoch=1)
    run.evaluate(weights=ParamRestore(weights))
    expected = metrics.confusion_matrix(data["label"], (data["x"] @ weights["w"]).argmax(-1))
    np.testing.assert_array_equal(matrix.counts, expected)
    run.evaluate(flow(8, 8), SavePredictions())
    assert Path("run/predictions/validation-other-step-4.npz").exists()
    with pytest.raises(TypeError, match="dataflow too"):
        run.evaluate(prefix="test")
    for name, params in [("validation", run.params), ("validation-restored", weights)]:
        with np.load(f"run/predictions/{name}-step-4.npz") as saved:
            np.testing.assert_allclose(saved["logits"], data["x"] @ params["w"], atol=1e-5)


def test_the_worst_sequences_are_ranked_by_their_real_tokens():
    worst = WorstExamples(3, describe=lambda example: example["text"].upper())
    nats = np.array([[1, np.nan], [2, 2], [np.nan, 0], [3, 0], [2, 2]])
    mask = np.array([[1, 0], [1, 1], [1, 1], [1, 0], [1, 1]])
    for rows in (slice(0, 3), slice(3, 5)):
        values = {"loss": [Weighted(nats[rows], mask[rows]), np.float32(9)]}
        worst.update(None, values, {"text": list("abcde")[rows], "none": None})
    assert [x.text for x in worst.examples] == [
        "example 2, loss nan\nC",
        "example 3, loss 3\nD",
        "example 1, loss 2\nB",
    ]
    with pytest.raises(ValueError, match="Leave the mean out"):
        worst.update(None, {"loss": np.float32(1)}, {"text": ["a", "b"]})


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 1), (3, 8, 8)])
def test_images_are_found_by_their_shape(shape):
    worst, images = WorstExamples(1), RNG.normal(size=(3, *shape))
    worst.update(None, {"loss": np.array([0, 2, 1])}, {"label": np.arange(3), "image": images})
    np.testing.assert_array_equal(worst.examples[0].image, images[1])
    shown = worst.figure().axes[0].images[0].get_array()
    assert (shown.shape[:2], shown.min(), shown.max()) == ((8, 8), 0, 1)


def test_a_tuples_label_is_named_and_a_mask_is_not_the_image():
    worst, images = WorstExamples(1, classes=["cat", "dog"], label=2), RNG.random((2, 8, 8, 3))
    batch = np.zeros((2, 8, 8), np.uint8), images, np.arange(2), np.array([7, 8])
    worst.update(None, {"loss": np.arange(2)}, batch)
    assert worst.examples[0].text == "example 1, loss 1\nlabel: dog\nfield 3: 8"
    np.testing.assert_array_equal(worst.examples[0].image, images[1])


def test_a_label_in_a_jax_array_is_named():
    worst = WorstExamples(1, classes=["cat", "dog"])
    worst.update(None, {"loss": np.arange(2)}, {"label": jnp.arange(2)})
    assert worst.examples[0].text == "example 1, loss 1\nlabel: dog"


class Rising(Inferencer):
    def __init__(self):
        self.higher_is_better = {"loss_margin": True}  # against what the name suggests

    def update(self, outputs, values, batch):
        pass

    def result(self):
        return {"loss_margin": self.trainer.global_step}


def test_a_declared_direction_holds_under_a_prefix_and_against_a_saver():
    runners = [InferenceRunner(flow(8, 8), Rising(), prefix) for prefix in ("dev", "test")]
    run = trained(
        EarlyStopping("dev_loss_margin", 1),
        StatMonitorParamSetter("learning_rate", "test_loss_margin", lambda x: x, 0, 2),
        runners[0],
        PeriodicTrigger(runners[1], every_k_epochs=1),
        model=linear(optimizer=injected()),
        max_epoch=3,
    )
    assert run.monitors.peek_best("dev_loss_margin") == 12
    assert run.monitors.peek_best("test_loss_margin") == 12
    with pytest.raises(ValueError, match=r"dev_loss_margin is better when it is higher.*MaxSaver"):
        trained(MinSaver("dev_loss_margin"), InferenceRunner(flow(8, 8), Rising(), "dev"))


def test_a_direction_must_name_its_stat():
    rising = Rising()
    rising.higher_is_better = True
    with pytest.raises(TypeError, match=r"Rising.higher_is_better is True.*{'accuracy': True}"):
        trained(InferenceRunner(flow(8, 8), rising))


@dataclasses.dataclass
class Wrapper(Inferencer):
    trainer: str  # its own, in place of the one that a pass gives it
    inner: Inferencer

    def reset(self):
        self.inner.reset()

    def update(self, *results):
        self.inner.update(*results)

    def result(self):
        return self.inner.result()


def test_an_inferencer_keeps_its_own_attributes_and_may_wrap_another():
    wrapper = Wrapper("probe", Score(metrics.accuracy_score))
    before, listed = dict(vars(wrapper)), [wrapper]
    runner = InferenceRunner(flow(8, 8), listed, "dev")
    listed.append(ConfusionMatrix(3))  # as for a second runner
    assert list(trained(runner, max_epoch=1).evaluate()) == ["dev_accuracy_score"]
    assert vars(wrapper) == before
