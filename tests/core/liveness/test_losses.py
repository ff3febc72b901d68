"""What becomes of the jobs of a dead worker."""

from workhorse.core.liveness import deaths
from workhorse.core.liveness.deaths import Death
from workhorse.core.liveness.losses import judge
from workhorse.model.attempts import Claim

KILLED = Death("was killed by SIGKILL", is_crash=True)


def claim(id, **fields):
    usual = {"id": id, "number": 1, "attempt": 1, "name": "work", "retries": 1}
    return Claim(**dict.fromkeys(Claim.__struct_fields__) | usual | fields)


def losses(death, *claims):
    return list(judge(claims, "host:1", death, {}, set()).values())


def test_a_suspect_among_others_gets_one_try_beyond_its_last_and_no_second():
    last, again = claim(1, attempt=2), claim(2, attempt=2, loss=deaths.of_suspect("lost"))
    assert [one.counts for one in losses(KILLED, last, again, claim(3), claim(4, retries=0))] == [0, 1, 1, 1]
    assert losses(KILLED, last)[0].counts


def test_a_job_stays_a_suspect_when_it_is_lost_through_no_fault_of_its_own():
    earlier = [claim(2, loss=deaths.of_culprit("lost")), claim(3, loss=deaths.of_suspect("lost")), claim(4)]
    for death in (Death("died"), Death("was killed by SIGSEGV", is_crash=True, culprit=1)):
        errors = [one.failure.message for one in losses(death, claim(1), *earlier)[1:]]
        assert [(deaths.is_suspect(one), deaths.is_culprit(one)) for one in errors] == [(1, 1), (1, 0), (0, 0)]
