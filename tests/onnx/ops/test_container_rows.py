import pytest
from support.oracle import Case, filled, hold

HEADER = """<ir_version: 10, opset_import: ["": {}]>
rows ({}) => ({}) <int64 one = {{1}}, int64 two = {{2}}> {{ {} }}"""
PAIR = "both = SequenceConstruct(x, z)"
ADD_ROWS = "(total, row) => (next, kept) { next = Add(total, row) kept = Identity(next) }"
GROW = """(int64 i, bool go, old) => (bool on, new, kept) {
    on = Identity(go)  new = Concat<axis = 0>(old, z)  kept = Identity(z)
}"""


def row(operator, nodes, outputs="y", inputs="float[n, c] x, float[m, c] z", opset=21, **keywords):
    return Case(operator, {}, opset=opset, text=HEADER.format(opset, inputs, outputs, nodes), **keywords)


CASES = [
    row("SequenceEmpty", "y = SequenceEmpty<dtype = 7>()"),
    row("SequenceConstruct", "y = SequenceConstruct(x, z)"),
    row("SequenceInsert", f"{PAIR}  y = SequenceInsert(both, x, one)"),
    row("SequenceErase", f"{PAIR}  y = SequenceErase(both)"),
    row("SequenceAt", f"{PAIR}  y = SequenceAt(both, one)"),
    row("SequenceLength", "rows = SplitToSequence(x)  y = SequenceLength(rows)"),
    row("SplitToSequence", "y = SplitToSequence<axis = 1, keepdims = 0>(x)"),
    row("ConcatFromSequence", f"{PAIR}  y = ConcatFromSequence<axis = 0>(both)"),
    row("ConcatFromSequence", "rows = SplitToSequence(x, two)  y = ConcatFromSequence<axis = 0>(rows)"),
    row(
        "SequenceMap",
        f"{PAIR}  y = SequenceMap<body = g (float[] a) => (float[] b) {{ b = Transpose(a) }}>(both)",
        data_decides=True,
    ),
    row("Optional", "y = Optional(x)"),
    row("OptionalGetElement", "maybe = Optional(x)  y = OptionalGetElement(maybe)"),
    row("OptionalHasElement", "maybe = Optional(x)  y = OptionalHasElement(maybe)"),
    row(
        "If",
        """count = Size(x)  many = Greater(count, two)
        y = If<then_branch = a () => (t) { t = Identity(x) },
               else_branch = b () => (e) { e = Identity(z) }>(many)""",
    ),
    row("Loop", f'y, stack = Loop<body = g {GROW}>(two, "", x)', "y, stack"),
    row(
        "Scan",
        f"y, stack = Scan<num_scan_inputs = 1, body = g {ADD_ROWS}>(x, z)",
        "y, stack",
        "float[c] x, float[m, c] z",
    ),
    row(
        "Scan",
        f'y, stack = Scan<num_scan_inputs = 1, body = g {ADD_ROWS}>("", x, z)',
        "y, stack",
        "float[n, c] x, float[n, m, c] z",
        opset=8,
        sizes=filled("nmc"),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
