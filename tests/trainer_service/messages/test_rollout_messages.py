from dataclasses import replace

import numpy as np
import pytest

from tests.support.data import DECISION, SPEC, TRUNCATED, make_fragment
from trainer_service.config.run import RunSettings
from trainer_service.core import protocol as c
from trainer_service.core.errors import ProtocolError
from trainer_service.messages.learner_messages import decode_response, encode_response
from trainer_service.messages.worker_messages import RequestDecoder, encode_request

FRAGMENT = make_fragment([DECISION, TRUNCATED], obs_0=[1.5, -2], discrete=[[2, 1], [0, 0]], tick=9)
REPORT = c.Report(
    behaviors=(SPEC,),
    deliveries=(
        c.Delivery(
            "Agent",
            1,
            FRAGMENT,
            (c.Episode(2.5, 7, 1), c.Episode(0, 1, 0, 0.0)),
            0,
            {3: 4},
            (c.Game(0.5, (c.Contestant("B", -2),), 1, -0.25),),
        ),
    ),
    stats=(c.PlayerStat("a", 0.5, c.Aggregation.SUM),),
    notices=(c.Notice("hello", is_warning=True),),
    farewell=c.Farewell(),
    brains=(c.Brain("Agent", -1),),
    stats_lesson=2,
)


def test_a_report_survives_the_wire():
    decoded = RequestDecoder().report(encode_request(REPORT))
    assert replace(decoded, deliveries=()) == replace(REPORT, deliveries=())
    assert replace(decoded.deliveries[0], fragment=None) == replace(
        REPORT.deliveries[0], fragment=None
    )
    np.testing.assert_equal(decoded.deliveries[0].fragment.columns(), FRAGMENT.columns())


@pytest.mark.parametrize("graph", [None, c.ActingGraph(b"model", ("w",))])
def test_learner_messages_survive_the_wire(graph):
    message = c.LearnerMessage(
        c.Welcome((1, 2), RunSettings().engine, lockstep=True),
        c.Lesson(3, {"mass": c.Sampler("uniform", (0.1, 2.0), 4)}, 2),
        {"Agent": c.Assignment("{}", graph, 8, True, 10, send_interval_s=1.5)},
        {"Agent": c.Weights(5, b"weights")},
        {"Agent": 6},
        stop=True,
        lineup=c.Lineup(
            1,
            {
                "Agent": c.Opponents(
                    {0: 3, 1: -7}, {3: b"older"}, {-7: c.OutsideModel("a", b"b")}, True
                )
            },
            all_teams_learn=True,
        ),
    )
    assert decode_response(encode_response(message)) == message
    assert (
        decode_response(encode_response(c.LearnerMessage(lesson=c.Lesson()))).lesson == c.Lesson()
    )


def test_merged_learner_messages_keep_only_the_newest_weights():
    older = c.LearnerMessage(
        lesson=c.Lesson(1), weights={"A": c.Weights(1, b""), "B": c.Weights(1, b"")}
    )
    merged = older.merged_with(c.LearnerMessage(weights={"A": c.Weights(2, b"")}))
    assert {name: weights.version for name, weights in merged.weights.items()} == {"A": 2, "B": 1}
    assert merged.lesson == c.Lesson(1)


def test_merged_lineups_keep_just_the_unread_snapshots_that_are_still_in_use():
    def message(by_player, weights):
        return c.LearnerMessage(lineup=c.Lineup(0, {"A": c.Opponents(by_player, weights)}))

    older = message({0: 1, 1: 2}, {1: b"1", 2: b"2"})
    newer = message({0: 1, 1: 3}, {3: b"3"})
    merged = older.merged_with(c.LearnerMessage()).merged_with(newer)
    assert merged == message({0: 1, 1: 3}, {1: b"1", 3: b"3"})


def test_a_column_of_the_wrong_size_is_refused():
    request = encode_request(REPORT)
    request.report.deliveries[0].fragment.columns["reward"] = b"123"
    with pytest.raises(ProtocolError, match="column reward has 3 bytes"):
        RequestDecoder().report(request)


def test_a_delivery_for_an_unannounced_behavior_is_refused():
    with pytest.raises(ProtocolError, match="never announced"):
        RequestDecoder().report(encode_request(replace(REPORT, behaviors=())))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("obs_0", np.nan, "unusable observation"),
        ("group_reward", 1e30, "unusable observation or reward"),
        ("log_probs", -np.inf, "not finite"),
        ("kind", 9, "unknown kind"),
        ("discrete", 2, "outside its branch"),
        ("discrete", -1, "outside its branch"),
    ],
)
def test_a_value_that_would_spoil_an_update_is_refused(column, value, message):
    fragment = make_fragment([TRUNCATED], **{column: value})
    report = c.Report((SPEC,), (c.Delivery("Agent", 0, fragment),))
    with pytest.raises(ProtocolError, match=message):
        RequestDecoder().report(encode_request(report))
