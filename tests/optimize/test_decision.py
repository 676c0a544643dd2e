import pytest

from anchorfit.optimize.decision import Comparison, Decision, decide_verdict

MALFORMED, OTHER_FORM = {"is_malformed": True}, {"is_requested_form": False}


@pytest.mark.parametrize(
    ("current_passes", "fit_passes", "figures", "expected"),
    [
        (False, True, {}, ("use-fitted", "gate", True)),
        (True, True, {"gain_margin": 0}, ("use-fitted", "gain", True)),
        (True, True, {"gain_margin": -0.001}, ("keep", "gain", False)),
        (True, False, {"gain_margin": 1}, ("keep", "gate", False)),
        (False, False, {"trainable_gain": 0.01}, ("fail", "gate", True)),
        (False, False, {"trainable_gain": 0}, ("fail", "gate", False)),
        (True, True, {"band_loss": 0.049}, ("use-fitted", "gain", True)),
        (True, True, {"band_loss": 0.05}, ("keep", "band-loss", False)),
        (False, True, {"band_loss": 0.05}, ("fail", "band-loss", False)),
        (True, True, {"val_loss": 0.019}, ("use-fitted", "gain", True)),
        (True, True, {"val_loss": 0.02}, ("keep", "val-loss", False)),
        (False, True, {"val_loss": 0.02}, ("fail", "val-loss", False)),
        (False, True, MALFORMED | {"band_loss": 1}, ("use-fitted", "malformed", True)),
        (False, False, MALFORMED | {"trainable_gain": -1}, ("fail", "gate", True)),
        (True, True, OTHER_FORM | {"gain_margin": -1}, ("use-fitted", "requested", True)),
        (True, True, OTHER_FORM | {"val_loss": 0.02}, ("keep", "val-loss", False)),
        (True, False, OTHER_FORM, ("fail", "gate", True)),
    ],
)
def test_the_decision_table(current_passes, fit_passes, figures, expected):
    assert decide_verdict(Comparison(current_passes, fit_passes, **figures)) == Decision(*expected)
