import numba
import pytest

from simflow_native.simai_flows import murmur3


@numba.njit
def hashed(words, seed):
    """Python cannot call a function that is only for inlining."""
    return murmur3(words, seed)


@pytest.mark.parametrize(
    ("data", "seed", "expected"),
    [
        (b"\xff\xff\xff\xff", 0, 0x76293B50),
        (b"\x21\x43\x65\x87", 0, 0xF55B516B),
        (b"\x21\x43\x65\x87", 0x5082EDEE, 0x2362F9DE),
        (b"\0\0\0\0", 0, 0x2362F9DE),
        (b"aaaa", 0x9747B28C, 0x5A97808A),
        (b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", 0, 0xEE925B90),
    ],
)
def test_murmur3_gives_the_published_hashes(data, seed, expected):
    words = (int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4))
    assert hashed(tuple(words), seed) == expected
