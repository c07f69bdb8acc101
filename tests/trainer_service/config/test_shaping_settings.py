"""The settings of limits, and of a parameter that is drawn from a list."""

import numpy as np
import pytest

from trainer_service.config.loading import Draft, load_configuration
from trainer_service.config.parameters import SamplerSettings
from trainer_service.core.errors import CorralError
from trainer_service.core.protocol import Aggregation, Episode, PlayerStat
from trainer_service.core.scoring.score import mean_stats
from trainer_service.messages.side_channels import decode_parameters, encode_parameters
from trainer_service.stats.scene_stats import SceneStatCredit


@pytest.mark.parametrize("values", [[0, 1, 2, 6], [-3, -1, 0, 1000], [0], [0.1, 1.5, 6]])
def test_unity_draws_each_listed_value_equally_often(values):
    sent = SamplerSettings.model_validate(values).for_unity(1)
    (received,) = decode_parameters(encode_parameters({"track": sent})).values()
    intervals = np.array(received.values, np.float32).reshape(-1, 2)
    widths = intervals[:, 1] - intervals[:, 0]
    assert received.kind == "multirangeuniform"
    assert widths.min() > 0
    assert widths / widths.sum() == pytest.approx([1 / len(values)] * len(values), rel=0.01)
    for bounds in intervals.T:
        assert bounds == pytest.approx(values, abs=2e-7 * max(1, *values))
        assert bounds.astype(int).tolist() == [int(value) for value in values]


@pytest.mark.parametrize(
    ("limits", "parameters", "words"),
    [
        ({"A": 0.2}, {}, "write {max: 0.2}"),
        ({"A": {}}, {}, "needs `min` or `max`"),
        ({"A": {"min": 2, "max": 1}}, {}, "above the max"),
        ({"A": {"min": 0, "max": 1, "by": "p"}}, {}, "pushes one way"),
        ({"A": {"max": 1, "by": "p"}, "B": {"max": 1, "by": "p"}}, {}, "its own parameter"),
        ({"A": {"max": 1, "by": "p"}}, {"p": [1, 2]}, "a limit steers"),
        ({"A": {"max": 1, "by": "p"}}, {"p": -1}, "not negative"),
        ({"A": {"max": 1, "by": "pü"}}, {}, "ASCII"),
    ],
)
def test_a_limit_that_cannot_work_is_refused(limits, parameters, words):
    document = {"default_settings": {"limits": limits}, "environment_parameters": parameters}
    with pytest.raises(CorralError) as refusal:
        load_configuration(document)
    assert words in str(refusal.value)


@pytest.mark.parametrize("written", [{}, {"demo_path": "Old.demo"}])
def test_the_demo_flag_goes_with_the_files_style(written):
    draft = Draft({"behaviors": {"Kart": {"behavioral_cloning": {"style": 0.5} | written}}})
    settings = draft.validate({"behavioral_cloning": {"demo_path": "New.demo"}}).settings
    cloning = settings.behaviors["Kart"].behavioral_cloning
    assert (cloning.style, cloning.demo_path.name) == (0.5, "New.demo")


def test_stats_are_credited_to_episodes_as_the_scene_aggregates_them():
    credit = SceneStatCredit(limited=["Limited"])
    ended = Episode(0.0, 1, 0)
    credit.add([PlayerStat("Mean", 1), PlayerStat("Mean", 2), PlayerStat("Mean", float("nan"))])
    credit.add([PlayerStat("Sum", 6, Aggregation.SUM)])
    assert credit.credit([ended._replace(is_unfinished=True)])[0].stats == ()
    first = credit.credit([ended] * 3)
    credit.add([PlayerStat(f"Other {number}", 0) for number in range(100)])
    credit.add([PlayerStat("Mean", 6), PlayerStat("Limited", 1)])
    stats = mean_stats([*first, *credit.credit([ended])])
    assert (stats["Mean"], stats["Sum"], stats["Limited"], len(stats)) == (3, 1.5, 1, 32)
