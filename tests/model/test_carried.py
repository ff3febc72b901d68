"""The list of what a job carries, against those who go by it."""

from workhorse.model.attempts import Claim
from workhorse.model.options import CARRIED, EXCLUSIVE
from workhorse.model.records import Job
from workhorse.ops import job_actions
from workhorse.tables.schema import jobs


def test_all_that_a_job_carries_is_stored_and_shown():
    assert set(CARRIED) <= set(jobs.c.keys())
    assert set(CARRIED) - set(Job.__struct_fields__) == {"member_status"}


def test_claims_and_resets_know_each_exclusive_option():
    assert set(EXCLUSIVE) <= set(Claim.__struct_fields__) & set(job_actions.LockedJob._fields)
    assert set(EXCLUSIVE) == set(job_actions._WIN_BACK)
