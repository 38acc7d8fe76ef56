import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from emojax.errors import UserError
from emojax.scoring.metrics import UNSCORED, compute_metrics, get_class_ids, get_predicted_ids
from emojax.scoring.priors import Priors

CLASSES = ("anger", "joy", "neutral", "sadness")


@given(st.lists(st.tuples(st.integers(UNSCORED, 3), st.integers(0, 3))), st.integers(0, 3))
def test_compute_metrics_matches_scikit_learn(pairs, scored_class_id):
    true_ids, predicted_ids = np.array([*pairs, (scored_class_id, 0)]).T
    actual = compute_metrics(true_ids, predicted_ids, CLASSES, background="neutral")
    true_ids, predicted_ids = true_ids[true_ids != UNSCORED], predicted_ids[true_ids != UNSCORED]
    present_classes = {"labels": np.unique(true_ids), "zero_division": 0}
    assert actual["wa"] == pytest.approx(metrics.accuracy_score(true_ids, predicted_ids))
    assert actual["uwa"] == pytest.approx(
        metrics.recall_score(true_ids, predicted_ids, average="macro", **present_classes)
    )
    for average in ("weighted", "macro"):
        assert actual[f"{average}_f1"] == pytest.approx(
            metrics.f1_score(true_ids, predicted_ids, average=average, **present_classes)
        )
    assert actual["micro_f1"] == pytest.approx(
        metrics.f1_score(true_ids, predicted_ids, average="micro", labels=[0, 1, 3], zero_division=0)
    )
    assert actual["confusion"] == metrics.confusion_matrix(true_ids, predicted_ids, labels=range(4)).tolist()
    precision = metrics.precision_score(true_ids, predicted_ids, average=None, labels=range(4), zero_division=0)
    assert [scores["precision"] for scores in actual["per_class"].values()] == pytest.approx(precision)
    assert bool(actual["notes"]) == (len(present_classes["labels"]) < 4)
    assert actual["scored_turns"] + actual["unscored_turns"] == len(pairs) + 1


def test_get_class_ids_ignores_case_and_whitespace():
    assert get_class_ids(["JOY", " anger", None, "fear", ""], CLASSES).tolist() == [1, 0, UNSCORED, UNSCORED, UNSCORED]


@given(st.lists(st.integers(1, 1000), min_size=4, max_size=4), st.floats(0, 1))
def test_uninformed_logits_give_requested_prior(counts, power):
    priors = Priors(CLASSES, tuple(counts), power, "equal")
    assert np.average(priors.compute_loss_weights(), weights=counts) == pytest.approx(1)
    uninformed_logits = np.log(counts * priors.compute_loss_weights())[None]  # The minimiser of the weighted loss.
    assert priors.compute_probabilities(uninformed_logits)[0] == pytest.approx([0.25] * 4)
    assert priors.compute_probabilities(uninformed_logits, "training")[0] == pytest.approx(
        np.array(counts) / sum(counts)
    )
    class_weights = {"sadness": 4, "Joy": 2, "anger": 1, "neutral": 3}
    assert priors.compute_probabilities(uninformed_logits, class_weights)[0] == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_class_without_training_turns_has_zero_probability():
    assert Priors(CLASSES, (5, 0, 5, 5), 0.75, "equal").compute_probabilities(np.array([[0, 9.0, 0, 0]]))[0, 1] == 0


@pytest.mark.parametrize(
    "prior", ["flat", {"joy": 1}, dict.fromkeys(CLASSES, 0), dict.fromkeys(CLASSES, np.nan), dict.fromkeys("abcd", 1)]
)
def test_invalid_prior_raises_user_error(prior):
    with pytest.raises(UserError, match="prior"):
        Priors(CLASSES, (1, 1, 1, 1), 0, "equal").resolve_prior(prior)


def test_turn_with_no_prediction_is_scored_as_scikit_learn_scores_an_unknown_class():
    rng = np.random.default_rng(0)
    true_ids, probabilities = rng.integers(3, size=60), rng.dirichlet(np.ones(3), size=60)
    probabilities[::5] = np.nan
    predicted_ids = get_predicted_ids(probabilities)
    actual = compute_metrics(true_ids, predicted_ids, ["a", "b", "c"])
    assert (actual["scored_turns"], actual["unpredicted_turns"], np.sum(actual["confusion"])) == (60, 12, 48)
    assert actual["uwa"] == pytest.approx(
        metrics.recall_score(true_ids, predicted_ids, labels=range(3), average="macro")
    )
    for average in ("weighted", "macro", "micro"):
        expected = metrics.f1_score(true_ids, predicted_ids, labels=range(3), average=average)
        assert actual[f"{average}_f1"] == pytest.approx(expected)
