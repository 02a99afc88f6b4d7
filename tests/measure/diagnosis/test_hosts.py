from itertools import combinations

import pytest

from simflow.measure.diagnosis.hosts import Trial, suspect_hosts


def suspects(slow, healthy):
    trials = [Trial(frozenset(hosts), hosts in slow, "") for hosts in [*slow, *healthy]]
    return [(each.host, each.slow_runs, each.runs) for each in suspect_hosts(trials)]


@pytest.mark.parametrize("bad", ["c", "be", "adf"])
def test_all_pairs_find_the_bad_hosts(bad):
    pairs = list(combinations("abcdef", 2))
    slow = [pair for pair in pairs if set(pair) & set(bad)]
    assert suspects(slow, set(pairs) - set(slow)) == [(host, 5, 5) for host in bad]


def test_one_round_cannot_separate_a_pair():
    assert suspects(["ab"], ["cd", "ef"]) == [("a", 1, 1), ("b", 1, 1)]


def test_a_partner_that_is_never_cleared_is_not_blamed():
    assert suspects(["ab", "ac"], ["de"]) == [("a", 2, 2)]


def test_one_lucky_run_clears_no_host():
    assert suspects(["ab", "ac", "ad", "ae"], ["af", "bc", "de"]) == [("a", 4, 5)]


@pytest.mark.parametrize(
    ("slow", "healthy"), [(["ab", "ac", "bc"], []), (["ac"], ["ab", "cd"]), (["abcdef"], ["gh"])]
)
def test_no_host_stands_out(slow, healthy):
    assert suspects(slow, healthy) == []
