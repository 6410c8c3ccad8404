"""The stock metrics on seeded, awkward data: absent classes, ties, masks and extreme logits."""

import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from flowtrain import Weighted
from flowtrain.callbacks import (
    ClassificationError,
    ConfusionMatrix,
    InferenceRunner,
    MinSaver,
    ScalarStats,
    Score,
    WorstExamples,
)
from tests.helpers import classify, flow, history, linear, trained

SEEDS, SCALES = range(12), (1, 40, 1e4)
AUROC, PRECISION = metrics.roc_auc_score, metrics.average_precision_score


def uneven(count):
    """The rows of some batches, of which the first has one example."""
    return np.split(np.arange(count), sorted({1, count // 3 + 1, count - 2} - {0, count}))


def stats_of(inferencer, outputs, labels):
    inferencer.reset()
    for rows in uneven(len(labels)):
        inferencer.update(outputs[rows], {}, {"label": labels[rows]})
    return {name.removeprefix("validation_"): x for name, x in inferencer.result().items()}


def score(fn, outputs, labels, **options):
    return stats_of(Score(fn, "score", **options), np.asarray(outputs), np.asarray(labels))["score"]


def drawn(seed, *shape):
    """Logits of some scale and type. Rows repeat, which makes ties."""
    rng = np.random.default_rng(seed)
    logits = (rng.normal(size=(30, *shape)) * SCALES[seed % 3])[rng.integers(0, 30, 48)]
    return rng, logits.astype(jnp.bfloat16 if seed % 4 == 3 else np.float32)


def classes_drawn(seed):
    """Five classes, of which up to three are absent, with padding. Also the part that counts."""
    rng, logits = drawn(seed, 5)
    labels = rng.choice(rng.permutation(5)[: 5 - seed // 3], 48)
    labels[rng.random(48) < 0.2] = -100
    return logits, labels, logits[labels >= 0].astype(float), labels[labels >= 0]


def odds_of(logits, chosen):
    return logits[:, chosen] - special.logsumexp(np.delete(logits, chosen, 1), 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_two_classes_rank_by_their_logits(seed):
    rng, pair = drawn(seed, 2)
    labels, gap = rng.integers(0, 2, 48), pair[:, 1].astype(float) - pair[:, 0].astype(float)
    for fn in (AUROC, PRECISION):
        assert score(fn, pair, labels[:, None]) == pytest.approx(fn(labels, gap))
        expected = fn(labels, pair[:, 0].astype(float))
        assert score(fn, pair[:, :1], np.float32(labels)) == pytest.approx(expected)
    for fn in (metrics.log_loss, metrics.brier_score_loss):
        assert score(fn, pair, labels) == pytest.approx(fn(labels, special.expit(gap)), rel=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_several_classes_rank_over_those_present(seed):
    logits, labels, wide, true = classes_drawn(seed)
    odds, present = np.stack([odds_of(wide, c) for c in range(5)], 1), np.unique(true)
    for fn, options in ((AUROC, {"multi_class": "ovr"}), (PRECISION, {})):
        each = [fn(true == c, odds[:, c]) for c in present]
        expected = {
            "macro": np.mean(each),
            "weighted": np.average(each, weights=np.bincount(true)[present]),
            "micro": fn(np.eye(5)[true].ravel(), odds.ravel()),
        }
        for average, value in expected.items():
            found = score(fn, logits, labels, ignore=-100, average=average, **options)
            assert found == pytest.approx(value), (fn, average)
    pairs = [
        (odds[true == a, a, None] > odds[true == b, a]).mean() / 2
        + (odds[true == a, a, None] >= odds[true == b, a]).mean() / 2
        for a in present
        for b in present
        if a != b
    ]
    found = score(AUROC, logits, labels, ignore=-100, multi_class="ovo")
    assert found == pytest.approx(np.mean(pairs))


@pytest.mark.parametrize("seed", SEEDS)
def test_other_scores_of_classes(seed):
    logits, labels, wide, true = classes_drawn(seed)
    for fn, given, options in [
        (metrics.log_loss, special.softmax(wide, 1), {"labels": range(5)}),
        (metrics.top_k_accuracy_score, wide, {"labels": range(5)}),
        (metrics.hinge_loss, wide, {"labels": range(5)}),
        (metrics.accuracy_score, wide.argmax(1), {}),
        (metrics.matthews_corrcoef, wide.argmax(1), {}),
    ]:
        expected = fn(true, given, **options)
        assert score(fn, logits, labels, ignore=-100) == pytest.approx(expected), fn


@pytest.mark.parametrize("seed", SEEDS)
def test_an_ignored_class_is_a_mistake_to_predict_and_enters_no_mean(seed):
    logits, labels, wide, true = classes_drawn(seed)
    void = int(true[0])
    pair, ignore = (true[true != void], wide.argmax(1)[true != void]), [void, -100]
    macro = {"labels": np.setdiff1d(np.union1d(*pair), void), "average": "macro"}
    found = stats_of(ConfusionMatrix(5, ignore=ignore), logits, labels)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert found["mean_iou"] == pytest.approx(metrics.jaccard_score(*pair, **macro))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(*pair, **macro))
    assert all(math.isnan(found[f"{x}/{void}"]) for x in ("precision", "recall", "f1", "iou"))
    same = score(metrics.f1_score, logits, labels, ignore=ignore, average="macro")
    assert same == pytest.approx(found["macro_f1"])


@pytest.mark.parametrize("seed", range(6))
def test_a_table_with_missing_labels_is_scored_by_column(seed):
    rng, logits = drawn(seed, 4)
    missing, labels = (-1, np.nan)[seed % 2], rng.integers(0, 2, (48, 4))
    kept, wide = rng.random((48, 4)) < [0.9, 0.5, 0, 0.7], logits.astype(float)
    logits, table = np.where(kept, logits, np.float32("nan")), np.where(kept, labels, missing)
    for fn, given in ((AUROC, wide), (PRECISION, wide), (metrics.f1_score, wide > 0)):
        each = [fn(labels[kept[:, i], i], given[kept[:, i], i]) for i in (0, 1, 3)]
        expected = {
            "macro": np.mean(each),
            "weighted": np.average(each, weights=(labels * kept).sum(0)[[0, 1, 3]]),
            "micro": fn(labels[kept], given[kept]),
        }
        for average, value in expected.items():
            assert score(fn, logits, table, ignore=missing, average=average) == pytest.approx(value)


@pytest.mark.parametrize("average", ["macro", "weighted", "micro", "samples"])
def test_ignoring_nothing_changes_nothing(average):
    rng, logits = drawn(1, 3)
    labels = rng.permuted(np.tile([[0, 1, 1], [0, 0, 1]], (24, 1)), axis=1)
    for fn, given, outputs in [
        (AUROC, logits, logits),
        (metrics.f1_score, logits > 0, logits),
        (metrics.f1_score, logits > 0, logits > 0),
    ]:
        for ignore in (None, -1):
            found = score(fn, outputs, labels, ignore=ignore, average=average)
            assert found == pytest.approx(fn(labels, given, average=average))


def test_a_function_without_an_average_is_told_how_to_read_a_table():
    rng, outputs = drawn(0, 2)
    kept, sentinel = rng.random((48, 2)) < 0.7, -999.9
    targets = np.float32(np.where(kept, outputs * [1, 9] + rng.normal(size=(48, 2)), sentinel))
    for options in ({}, {"average": "weighted"}):
        with pytest.raises(ValueError, match=r'each column.*average="macro".*average="micro"'):
            score(metrics.r2_score, outputs, targets, ignore=sentinel, **options)
    each = [metrics.r2_score(targets[kept[:, i], i], outputs[kept[:, i], i]) for i in range(2)]
    for fn, given, options, expected in [
        (metrics.r2_score, outputs, {"average": "macro"}, np.mean(each)),
        (metrics.r2_score, outputs, {"average": "micro"}, None),
        (metrics.r2_score, outputs[..., None], {}, None),  # one output for each token
        (metrics.mean_squared_error, outputs, {}, None),
    ]:
        expected = fn(targets[kept], outputs[kept]) if expected is None else expected
        found = score(fn, given, targets, ignore=sentinel, **options)
        assert found == pytest.approx(expected, abs=1e-5)


def test_sequences_of_any_length_are_scored_together():
    rng, logits = drawn(2, 3)
    labels, metric = rng.integers(-1, 2, (48, 3)), Score(AUROC, "auc", ignore=-1)
    labels[:16, 1:] = -1
    metric.update(logits[:16, :1, None], {}, {"label": labels[:16, :1]})
    metric.update(logits[16:], {}, {"label": labels[16:]})
    assert metric.result() == {
        "auc": pytest.approx(AUROC(labels[labels >= 0], logits[labels >= 0]))
    }


def test_infinite_logits_and_a_function_of_ones_own():
    def auc(y_true, y_proba):
        assert 0 <= y_proba.min() <= y_proba.max() <= 1
        assert (y_proba > 0.5).tolist() == (logits > 0).tolist()
        return AUROC(y_true, y_proba)

    logits = np.array([-np.inf, -2e4, -1e4, 40, 41, 3e38, np.inf], np.float32)
    for first in range(1, 7):
        labels = np.arange(7) >= first
        assert score(auc, logits, labels) == 1
        assert score(auc, np.stack([0 * labels, logits], 1), labels) == 1
    sure = np.where(np.eye(3), np.inf, -np.inf)[[0, 1, 2, 0]]
    assert score(AUROC, sure, [0, 1, 2, 0], multi_class="ovr") == 1
    assert score(metrics.log_loss, sure, [0, 1, 2, 0]) == pytest.approx(0)
    assert math.isnan(score(metrics.mean_squared_error, logits, np.zeros(7)))


def test_probabilities_keep_the_order_that_only_the_other_class_shows():
    first = np.float32([1e-10, 1e-20, 1e-30, 0])
    assert score(AUROC, np.stack([first, 1 - first], 1), [0, 0, 1, 1], from_logits=False) == 1


def test_what_is_absent_is_named(caplog):
    _, logits = drawn(0, 4)
    labels = np.arange(48) % 3
    for _ in range(2):
        assert 0 < score(AUROC, logits, labels, multi_class="ovr") < 1
    assert caplog.text.count("no example of class 3, so score is the mean over the other") == 1
    for fn in (AUROC, PRECISION):
        assert math.isnan(score(fn, logits[:, 0], np.zeros(48)))
    assert "no example of class 1, so score is NaN" in caplog.text
    table = labels[:, None] >= [1, 2, 3, 0]
    assert score(PRECISION, logits, table) == pytest.approx(PRECISION(table[:, :2], logits[:, :2]))
    assert "only one value among its labels: 2, 3" in caplog.text
    with pytest.raises(ValueError, match="no example of class 3"):
        score(lambda y_true, y_score: AUROC(y_true, y_score, multi_class="ovr"), logits, labels)
    with pytest.raises(ValueError, match="multi_class"):  # also if a first batch has one class
        score(AUROC, logits, np.zeros(48))


def test_padding_that_is_not_named_is_refused():
    with pytest.raises(ValueError, match=r"label -100 is no class's number.*ignore="):
        score(metrics.accuracy_score, [0, 1, 2, 0], [0, 1, 2, -100])
    one_hot = np.array([[0, 1], [1, 0], [-1, -1], [0, 1]])
    for metric in (ConfusionMatrix(2, ignore=-1), Score(metrics.f1_score, ignore=-1)):
        with pytest.raises(ValueError, match="one-hot"):
            stats_of(metric, np.float32(one_hot)[None].repeat(4, 0), one_hot[None].repeat(4, 0))


def mean_of(inferencer, *terms):
    inferencer.reset()
    for rows in uneven(48):
        parts = [
            Weighted(x[0][rows], x[1][rows]) if isinstance(x, tuple) else x[rows] if x.ndim else x
            for x in terms
        ]
        inferencer.update(None, {"loss": parts}, rows)
    (value,) = inferencer.result().values()
    return value


@pytest.mark.parametrize("seed", range(4))
def test_a_masked_mean_is_exact(seed):
    rng, values = drawn(seed, 3)
    weights = rng.integers(0, 3, (48, 1)) * (np.arange(48) > 16)[:, None]  # two batches have none
    expected = np.average(values.astype(float), weights=weights.repeat(3, 1))
    masked = np.where(weights, values, np.float32("nan")), weights
    assert mean_of(ScalarStats(), masked, np.float32(2)) == pytest.approx(expected + 2)


def test_a_mean_of_nothing_is_nan():
    ones, padding = np.ones((48, 3)), np.full(48, -100)
    nothing, decay = (ones, 0 * ones), np.float32(0.01)
    for terms in ([nothing], [nothing, decay], [ones[:, :0]]):
        assert math.isnan(mean_of(ScalarStats(), *terms))
        assert math.isnan(mean_of(ClassificationError("loss"), *terms))
    assert (
        mean_of(ScalarStats(), nothing, ones) == mean_of(ScalarStats(), nothing, (ones, ones)) == 1
    )
    for metric in (ConfusionMatrix(3, ignore=-100), Score(metrics.log_loss, ignore=-100)):
        assert all(map(math.isnan, stats_of(metric, ones, padding).values()))
    worst = WorstExamples(2)
    worst.update(None, {"loss": Weighted(-ones[:2], np.eye(2, 3) * [[0], [1]])}, np.zeros(2))
    assert [example.position for example in worst.examples] == [1]


def masked_from(first_id):
    def loss(outputs, batch, ctx):
        return {"loss": Weighted(classify(outputs, batch, ctx)["loss"], batch["id"] >= first_id)}

    return linear(loss)


def warnings():
    return [line for line in Path("run/log.log").read_text().splitlines() if "WARNING" in line]


def test_masked_batches_are_harmless_but_a_masked_pass_is_never_the_best():
    runner = InferenceRunner(flow(16, 16), ScalarStats("loss"))
    run = trained(runner, MinSaver("validation_loss"), model=masked_from(48))
    assert history(run, "loss").count(0) == 6
    assert np.isnan(history(run, "validation_loss")).tolist() == [True, True]
    assert not Path("run/min-validation_loss").exists()
    (warning,) = warnings()
    assert "'loss', or a term of it, has no weight" in warning


@pytest.mark.parametrize("limit", [{"max_epoch": 2}, {"max_steps": 2, "steps_per_epoch": 4}])
def test_training_with_no_weight_is_reported_once(limit):
    trained(model=masked_from(64), **limit)
    assert sum("no example has any weight" in line for line in warnings()) == 1


def first_columns_log_loss(y_true, y_proba):
    """A function of the user's still gets the whole table."""
    return metrics.log_loss(y_true[:, 0], y_proba[:, 0])


def test_a_log_loss_and_a_brier_score_of_a_table_are_means_over_its_entries():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(60, 4)), rng.integers(2, size=(60, 4))
    chances = 1 / (1 + np.exp(-logits))
    expected = {
        metrics.log_loss: -np.log(np.where(labels, chances, 1 - chances)).mean(),
        metrics.brier_score_loss: ((chances - labels) ** 2).mean(),
        metrics.d2_log_loss_score: metrics.d2_log_loss_score(labels.ravel(), chances.ravel()),
        first_columns_log_loss: metrics.log_loss(labels[:, 0], chances[:, 0]),
    }
    for fn, value in expected.items():
        score = Score(fn, "x")
        score.update(logits, {}, {"label": labels})
        assert score.result()["x"] == pytest.approx(value)
    score = Score(metrics.r2_score, ignore=np.nan, average="macro", multioutput="variance_weighted")
    score.update(logits, {}, {"label": chances})
    with pytest.raises(ValueError, match="multioutput= would do nothing"):
        score.result()
