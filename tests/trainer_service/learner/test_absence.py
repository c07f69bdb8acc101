from types import SimpleNamespace

from trainer_service.learner.controller import AbsenceDetector


def test_only_silence_while_others_play_counts_and_a_known_gap_is_waited_out():
    clock = SimpleNamespace(now_s=0.0)
    detector = AbsenceDetector(timeout_s=10, clock=lambda: clock.now_s)

    def play(seconds, *behaviors):
        for _ in range(seconds):
            clock.now_s += 1
            detector.record(behaviors)
        return detector.is_absent("Boss")

    clock.now_s += 3600  # a pause
    assert [play(9, "Hero"), play(2, "Hero"), play(1, "Boss")] == [False, True, False]
    assert [play(29, "Hero"), play(1, "Boss")] == [True, False]
    assert [play(60, "Hero"), play(1, "Hero")] == [False, True]
