import numpy as np

from gaussjax.core.status import RUNNING, Status, first_flagged


def test_each_status_is_of_one_kind_and_has_a_message():
    sound = {s.name for s in Status if s.is_sound}
    neither = {s.name for s in Status if not s.is_sound and not s.blames_input}
    assert (sound, neither) == ({"CONVERGED", "MAX_ITER", "STEPPED"}, {"COLLAPSED", "STALLED"})
    assert not any(s.is_sound and s.blames_input for s in Status)
    assert len({s.message for s in Status}) == len(Status)


def test_the_first_flag_that_is_set_wins():
    flags = {Status.STALLED: np.False_, Status.MAX_ITER: np.array([0, 1]), Status.CONVERGED: True}
    assert first_flagged(flags) == Status.MAX_ITER
    assert first_flagged({Status.STALLED: np.False_}) == RUNNING
