"""Devices, copies and syncs of ONNX models."""

from pathlib import Path

import pytest
from support.small_models import model, scratch_registry

import foreshape as fs

DECODER = Path(__file__).parents[2] / "examples" / "decoder.onnxtxt"


def place(text, target="cuda", **pins):
    return fs.infer(model(text)).place(target, pins)


def copies(placement):
    return [(each.tensor, each.stream, str(each.bytes)) for each in placement.copies]


def synced(placement):
    return [each.node.call.name for each in placement.syncs]


@pytest.mark.parametrize("dims", [{}, {"batch": 1, "seq": 3, "past": 2}])
def test_shape_arithmetic_stays_on_the_host(dims):
    placement = fs.infer(DECODER, dims=dims).place("cuda")
    on_host = {name for name, device in placement.devices.items() if device == "cpu"}
    assert on_host >= {"ids_shape", "total_length", "split_shape", "heads"}
    assert on_host.isdisjoint({"input_ids", "positions", "token_table", "scale", "logits"})
    assert (placement.copies, placement.syncs, placement.capturable) == ([], [], True)
    assert [placement.streams[name] for name in ("/embed/Add", "/head/MatMul", "/head/Transpose")] == [
        "host", "compute", "load",
    ]  # fmt: skip


def test_a_pinned_input_is_copied_once():
    placement = place("g (float[n] x) => (float[] y) { a = Relu(x)  y = Add(a, x) }", x="cpu")
    assert (copies(placement), placement.syncs) == ([("x", "host-to-device", "4*n")], [])
    assert placement.capturable is False


def test_a_pinned_operator_is_copied_to_and_from():
    placement = place("g (float[n] x) => (float[] y) { a = Relu(x)  b = Erf(a)  y = Neg(b) }", Erf="cpu")
    assert copies(placement) == [("a", "device-to-host", "4*n"), ("b", "host-to-device", "4*n")]
    assert (synced(placement), placement.devices["b"]) == (["Erf"], "cpu")


def test_a_pinned_output_is_brought_there():
    placement = place("g (float[n] x) => (float[] y) { y = Relu(x) }", y="cpu")
    assert (copies(placement), len(placement.syncs)) == ([("y", "device-to-host", "4*n")], 1)


def test_a_copy_between_devices_makes_no_one_wait():
    placement = place("g (float[2] x, float[2] z) => (float[] y) { y = Add(x, z) }", x="cuda:1", z="CUDA:0")
    assert (copies(placement), placement.syncs) == ([("x", "device-to-device", "8")], [])


def test_a_host_input_is_exempt_from_agreement():
    text = "g (float[6] x, int64[2] s) => (float[] y) { r = Reshape(x, s)  y = Relu(r) }"
    assert place(text, s="cpu").capturable
    assert (copies(place(text)), synced(place(text))) == ([("s", "device-to-host", "16")], ["Reshape"])


def test_a_size_that_data_decides_syncs_once():
    placement = place(
        "g (float[n] x) => (float[] y) { i = NonZero(x)  s = Shape(i)  y = ConstantOfShape(s) }"
    )
    assert (synced(placement), placement.copies) == (["NonZero"], [])
    assert "data decides" in placement.syncs[0].cause


def test_a_size_in_arithmetic_on_the_device_is_copied():
    placement = place("g (float[n] x) => (float[] y) { k = Size(x)  f = Cast<to=1>(k)  y = Div(x, f) }")
    assert copies(placement) == [("f", "host-to-device", "4")]


def test_a_branch_on_data_syncs():
    placement = place("""g (float[1] x) => (float[] y) { c = IsNaN(x)  y = If(c) <
        then_branch = a () => (float[] p) { p = Neg(x) },
        else_branch = b () => (float[] q) { q = Abs(x) }> }""")
    assert (synced(placement), placement.devices["y"], placement.devices["y > p"]) == (["If"], "cuda", "cuda")


def test_what_is_in_a_loop_counts_for_each_turn():
    placement = place("""g (float[4] x) => (float[] y) <int64 n = {5}> {
        y = Loop(n, , x) <body = turn (int64 i, bool on, float[] h) => (bool more, float[] next) {
            more = Identity(on)  next = Erf(h) }> }""", Erf="cpu")  # fmt: skip
    assert [(each.stream, each.bytes) for each in placement.copies] == [
        ("device-to-host", 80),
        ("host-to-device", 80),
    ]
    assert [each.times for each in placement.syncs] == [5]


def test_text_stays_on_the_host():
    placement = place("g (string[2] x) => (float[] y) { f = Cast<to=1>(x)  y = Neg(f) }")
    assert (placement.devices["x"], copies(placement)) == ("cpu", [("f", "host-to-device", "8")])


def test_on_the_cpu_nothing_is_copied():
    placement = fs.infer(DECODER).place("cpu")
    assert (set(placement.devices.values()), placement.copies, placement.syncs) == ({"cpu"}, [], [])


def test_an_operator_with_no_rule_leaves_the_capture_undecided():
    assert place("g (float[2] x) => (float[] y) { y = acme.Mystery(x) }").capturable is None


@pytest.mark.parametrize(
    ("parts", "expected", "stream", "syncs"),
    [
        ({}, [], "compute", 0),
        ({"device": "cpu"}, ["x", "k"], "host", 2),
        ({"device": lambda x, k: "cuda:1"}, ["x", "k"], "compute", 0),
        ({"stream": "collective"}, [], "collective", 0),
        ({"stream": lambda x, k: f"rank {x.rank}"}, [], "rank 1", 0),
        ({"host_inputs": (1,)}, ["k"], "compute", 1),
        ({"needs": (1,)}, ["k"], "compute", 1),
        ({"needs": (1,), "host_inputs": ()}, [], "compute", 0),
    ],
)
def test_a_users_operator_states_where_it_runs(parts, expected, stream, syncs):
    with scratch_registry():
        fs.op("acme::Op", **parts)(lambda x, k: x)
        placement = place("g (float[n] x, int64 k) => (float[] y) { y = acme.Op(x, k) }")
    assert [each.tensor for each in placement.copies] == expected
    assert (placement.streams["y"], len(placement.syncs)) == (stream, syncs)


def test_a_users_operator_whose_size_is_data_syncs():
    with scratch_registry():
        fs.op("acme::Op")(lambda x: fs.Tensor(x.dtype, [fs.unknown("it filters")]))
        assert synced(place("g (float[n] x) => (float[] y) { y = acme.Op(x) }")) == ["acme::Op"]


@pytest.mark.parametrize(
    ("target", "pins", "message"),
    [
        ("cdua", {}, "'cdua' is not a device"),
        ("cuda", {"Rellu": "cpu"}, "did you mean 'Relu'"),
        ("cuda", {"x": 0}, "'0' is not"),
    ],
)
def test_a_mistyped_name_is_refused(target, pins, message):
    with pytest.raises(fs.UsageError, match=message):
        place("g (float[n] x) => (float[] y) { y = Relu(x) }", target, **pins)
