"""Workers that die again and again."""

import pytest

from tests.support.fake_worker import job, undisturbed
from tests.support.rig import Rig
from tokenloom.engine.ranks.executor import RankError


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("deadly_length", [2, 6])
@pytest.mark.parametrize("culprit", range(4))
def test_only_the_request_that_kills_the_workers_alone_is_failed(culprit, deadly_length, stages):
    rig = Rig(stages=stages, steps_in_flight=stages + 1)
    rig.worker.is_deadly = lambda tokens: tokens[0] == culprit and len(tokens) >= deadly_length
    jobs = [job(key, [key, 5], 40, streamed=True) for key in range(6)]
    rig.run(*jobs)
    assert rig.endings[culprit].error[0] == "worker_crashed" and rig.losses == 3
    for one in jobs[:culprit] + jobs[culprit + 1 :]:
        assert (rig.tokens[one.key], rig.endings[one.key].finish_reason) == undisturbed(one, 0)
    assert rig.control.stats()["kv"]["used_blocks"] == 0


def test_suspects_that_run_well_alone_all_go_on():
    rig, jobs = Rig(), [job(key, [key, 5], 40, streamed=True) for key in range(4)]
    rig.worker.is_deadly = lambda tokens: len(tokens) > 5 and rig.losses < 2
    rig.run(*jobs)
    assert [rig.tokens[one.key] for one in jobs] == [undisturbed(one, 0)[0] for one in jobs]
    assert len(rig.worker.steps[-1].slots) > 1, "they share steps again"


def test_three_sets_of_new_workers_that_give_no_token_are_the_last():
    rig = Rig()
    rig.worker.is_deadly = lambda tokens: True
    with pytest.raises(RankError, match="after 3 sets of new workers gave no token"):
        rig.run(*(job(key, [key, 5], 40) for key in range(4)))
    assert rig.losses == 3
