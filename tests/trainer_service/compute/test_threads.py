import pytest
import torch

from trainer_service.compute import threads


@pytest.mark.parametrize(
    ("spare_cores", "are_held", "expected"),
    [(2.9, True, 3), (9, True, 4), (1.5, True, 1), (9, False, 1)],
)
def test_only_idle_cores_are_borrowed(monkeypatch, request, spare_cores, are_held, expected):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    glances = iter([(-1.0, 0.0), (0.0, spare_cores)])
    monkeypatch.setattr(threads, "_look", glances.__next__)
    threads.SpareThreads(own=1, most=4).borrow(are_held)
    assert torch.get_num_threads() == expected
