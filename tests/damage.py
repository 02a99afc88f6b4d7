"""Seeded damage to a file, for the property tests of readers."""

from hypothesis import settings
from hypothesis import strategies as st

from simflow.errors import InputError

QUICK = settings(derandomize=True, deadline=None, max_examples=60, database=None)

_PIECES = [
    *"\n\t ,;|#\"'=:.-[]{}\\0²٣",
    *("nan", "inf", "-1", "1e999", "1e-999", "null", "true", "9" * 30, "9" * 5000, "[" * 2000),
]
_INSERTIONS = st.sampled_from([piece.encode() for piece in _PIECES]) | st.binary(max_size=3)


@st.composite
def damaged(draw, text):
    """The bytes of `text`, with a few stretches cut, replaced or repeated."""
    data = text.encode()
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 4, 40, len(data)]))
        data = data[:start] + draw(_INSERTIONS | st.just(2 * data[start:end])) + data[end:]
    return data


def result_or_clear_error(read, path, data):
    """What `read` makes of `data`, or None after one short error that names the file and a fix."""
    path.write_bytes(data)
    try:
        return read(path)
    except InputError as error:
        refusal = error
    assert str(refusal.path) == str(path)
    assert refusal.fix
    assert str(refusal).isprintable()
    assert len(refusal.cause) < 300
    return None
