import pytest

from tiderl.offline.decision import choose_advice
from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.forecast import PolicyForecast
from tiderl.offline.hyperparameters import DEFAULTS


@pytest.mark.parametrize(
    ("immediate_z", "lasting_z", "look_count", "is_within_risk", "expected"),
    [
        (2.5, 2.5, 1, True, "deploy"),
        (2.5, 2.5, 26, True, "trial"),
        (3.0, 2.5, 26, False, "deploy"),
        (9.0, 1.5, 2, True, "trial"),
        (1.0, 1.0, 1, False, "keep"),
    ],
)
def test_advice(immediate_z, lasting_z, look_count, is_within_risk, expected):
    forecast = PolicyForecast(ScalarEstimate(9, 1), ScalarEstimate(lasting_z, 1), ScalarEstimate(immediate_z, 1))
    arguments = {"is_within_risk": is_within_risk, "look_count": look_count, "settings": DEFAULTS}
    assert choose_advice(forecast, has_change=True, **arguments) == expected
    assert choose_advice(forecast, has_change=False, **arguments) == "keep"
