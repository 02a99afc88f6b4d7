import pytest
from hypothesis import given

from simflow import InputError
from simflow.study.sweep.matrix import MAX_ROWS, read_matrix
from tests.damage import QUICK, damaged, result_or_clear_error

# Later releases must read this as it is.
VERSION_1 = """\
format_version: 1
layout: seq1f1b
spec:
  gpus: 8
  tp: 1
products:
  - {id: ['a b'], tp: [2, 4], pp: [1, 2]}
  - {id: [b]}
"""
CASES = [
    *({"gpus": "8", "id": "a b", "tp": tp, "pp": pp} for tp in "24" for pp in "12"),
    {"gpus": "8", "tp": "1", "id": "b"},
]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "matrix.yaml").write_bytes(text.encode(encoding))
        return read_matrix(tmp_path / "matrix.yaml")

    return read


def test_rows_expand_over_spec_with_the_last_key_fastest(read):
    matrix = read(VERSION_1)
    assert (list(matrix.cases()), matrix.count, matrix.layout) == (CASES, 5, "seq1f1b")


@pytest.mark.parametrize(
    "text",
    [
        VERSION_1.replace("\n", "\r\n"),
        VERSION_1.replace("\n  ", "\n\t"),
        VERSION_1.replace("'a b'", "\u2018a b\u2019"),
        VERSION_1.replace("gpus", "--GPUs").replace("spec", "Spec"),
        VERSION_1.replace(" ", "\u00a0"),
        f"---\n{VERSION_1}...\n",
        f"{VERSION_1}---\n",
        f"Our matrix:\n```yaml\n{VERSION_1}```\n",
        f"0\n代码\nPull Requests\nrobotdocs: change the structure\n# a comment\n\n{VERSION_1}",
        "".join(f"    {line}\n" for line in VERSION_1.splitlines()),
        '{"spec": {"gpus": 8, "tp": 1},\n"products": [{"id": "a b", "tp": [2, 4], "pp": [1, 2]},'
        '{"id": "b"}]}',
        "a: &a {gpus: 8}\nb: &b {gpus: 4, tp: 1}\nproducts:\n"
        "- {<<: [*a, *b], id: a b, tp: [2, 4], pp: [1, 2]}\n- {<<: [*a, *b], id: b}\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_matrix_reads_the_same_however_it_was_saved(read, text, encoding):
    matrix = read(text, encoding)
    assert (list(matrix.cases()), matrix.warnings) == (CASES, [])


def test_text_below_the_matrix_is_skipped_with_a_warning(read):
    matrix = read(f"{VERSION_1}Copyright 2026\n")
    assert list(matrix.cases()) == CASES
    assert "from line 9 on" in matrix.warnings[0]


def test_values_stay_text(read):
    (case,) = read(
        "spec: {seed: 010, id: no, chunk_layers: [[1, 3]], nccl: {NCCL_ALGO: Tree}, tp: ~}"
    ).cases()
    assert case == {"seed": "010", "id": "no", "chunk_layers": "1 3", "nccl": "NCCL_ALGO=Tree"}


def test_a_range_of_sizes_is_a_case_each(read):
    cases = read("spec: {minbytes: 1K, maxbytes: 16K, stepfactor: 4}").cases()
    assert [case["size"] for case in cases] == ["1024", "4096", "16384"]


def _bomb(first, nested):
    levels = (f"k{n + 1}: &k{n + 1} {nested.replace('*', f'*k{n}')}\n" for n in range(12))
    return f"k0: &k0 {first}\n{''.join(levels)}spec: *k12\n"


_HUNDRED = str(list(range(100)))
_REFUSALS = [
    ("", None, "no spec or products"),
    ("spec:\n", None, "no spec or products"),
    ("spec:\n  tp: 1\n  mirco_batch: 2\n", 3, "Did you mean micro_batch?"),
    ("common:\n  gpus: 8\nproducts: [{tp: 1}]\n", 1, "unknown section 'common'"),
    ("spec:\n  seeds: 3\n", 2, "as in seed:"),
    ("layuot: seq1f1b\nproducts: [{tp: 1}]\n", 1, "Did you mean layout?"),
    ("gpus: 8\nproducts: [{tp: 1}]\n", 1, "Indent it under spec"),
    ("spec: {tp: 1}\nspec: {pp: 1}\n", 2, "spec is here twice"),
    ("spec:\n  tp: 1\n  TP: 2\n", 3, "tp is here twice"),
    ("spec: {tp: 1}\n---\nspec: {pp: 1}\n", 3, "a second document"),
    ("spec: {tp: []}\n", 1, "tp has no value"),
    ("products: {tp: 1}\n", 1, "not a list of rows"),
    ("products:\n- tp\n", 2, "not a set of keys"),
    ("products:\n- {tp: [1, 2}\n", 2, "not YAML"),
    ("spec:\n  id: a\x07\n", 2, "control character"),
    ("spec: {tp: [[[1]]]}\n", 1, "a plain value is needed"),
    ("spec: {size: 1M, minbytes: 8}\n", 1, "in two ways"),
    ("new: 1\nspec: {tp: 1}\nfuture: 1\nformat_version: 2\n", 4, "reads up to 1"),
    ("spec: &a {<<: *a}\n", 1, "no anchor above it"),
    ("spec: " + "{a: " * 100_000, 1, "nested over 16 deep"),
    (_bomb("x", f"[{'*, ' * 9}]"), 8, "aliases expand"),
    (_bomb("{tp: 1}", f"{{{'<<: *, ' * 9}}}"), 8, "aliases expand"),
    (f"spec: {{id: {'x' * 70_000}}}", 1, "limit of 65,536 characters"),
    (f"spec: {{tp: &a {_HUNDRED}, pp: *a, cp: *a, ep: *a}}", 1, "limit of 1,000,000 cases"),
    ("products:\n" + "- {}\n" * (MAX_ROWS + 1), MAX_ROWS + 2, "limit of 50,000 rows"),
    ("#" * (5 << 20), None, "limit of 4 MiB"),
]


@pytest.mark.parametrize(("text", "line", "said"), _REFUSALS, ids=[each[2] for each in _REFUSALS])
def test_a_mistake_is_located(read, text, line, said):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert said in str(refusal.value)
    assert (refusal.value.path.name, refusal.value.line) == ("matrix.yaml", line)


@QUICK
@given(
    damaged(VERSION_1 + '  - &row {minbytes: 8, maxbytes: 1K, nccl: {A: "\\u0042"}}\n  - *row\n')
)
def test_a_damaged_matrix_is_read_or_clearly_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    matrix = result_or_clear_error(read_matrix, path, data)
    assert matrix is None or len(list(matrix.cases())) == matrix.count
