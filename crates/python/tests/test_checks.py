"""scikit-learn's own checks of an estimator."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import kronfusion

CANNOT_APPLY = {
    "check_n_features_in_after_fitting": "samples of another shape are refused, but in terms of shapes, not features",
    "check_estimators_empty_data_messages": "an empty mode is refused, but in terms of shapes, not features",
}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        kronfusion.FlipFlop(0.1),
        kronfusion.TeraLasso(),
        kronfusion.Sylvester(),
        kronfusion.Gemini(),
        kronfusion.Tlasso(),
    ],
    expected_failed_checks=lambda _: CANNOT_APPLY,
)
def test_estimator_checks(estimator, check):
    check(estimator)
