import pytest
from hypothesis import given
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.topology.host_list import compressed, expanded
from tests.damage import QUICK


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("n[1-2,7],m5", "n1 n2 n7 m5"),
        ("b a b", "b a b"),
        ("n[098-100]", "n098 n099 n100"),
        ("n[9-010]", "n9 n10"),
        ("r[0-1]n[1-2]", "r0n1 r0n2 r1n1 r1n2"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
    ],
)
def test_lists_expand_in_slurms_order(text, names):
    assert expanded(text) == names.split()


@pytest.mark.parametrize("text", ["n[3-1]", "n[a-c]", "n[1-4:2]", "n[1", "a[0-9999]b[0-9999]"])
def test_bad_lists_are_refused(text):
    with pytest.raises(InputError):
        expanded(text)


@QUICK
@given(st.lists(st.from_regex(r"(a|r1-n|b)[019]{0,3}", fullmatch=True), max_size=12))
def test_a_compressed_list_expands_to_the_same_names(names):
    assert expanded(",".join(compressed(names))) == names
