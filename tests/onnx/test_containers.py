"""Sequences, optionals and maps, held against onnxruntime."""

import numpy as np
import pytest
from support.verified import outputs, parse, verified

import foreshape as fs

NUMBERS = "<int64 zero = {0}, int64 two = {2}, int64 last = {-1}, bool yes = {1}>"


def test_listed_items_keep_their_own_shapes():
    text = f"""(float[n, 2] a, float[m, 2] b) => (float[] first, float[] final, float[] joined) {NUMBERS} {{
        pair = SequenceConstruct (a, b)
        three = SequenceInsert (pair, b, zero)
        rest = SequenceErase (three)
        first = SequenceAt (rest, zero)
        final = SequenceAt (rest, last)
        joined = ConcatFromSequence <axis = 0> (three)
    }}"""
    assert outputs(text) == ["float32[m, 2]", "float32[n, 2]", "float32[2*m + n, 2]"]


def test_chunks_of_a_symbolic_axis_join_up_again():
    text = f"""(float[n, 3] x) => (float[] first, float[] joined, int64 count) {NUMBERS} {{
        chunks = SplitToSequence (x, two)
        first = SequenceAt (chunks, zero)
        joined = ConcatFromSequence <axis = 0> (chunks)
        count = SequenceLength (chunks)
    }}"""
    result = verified(text)
    assert list(map(str, result.outputs[:2])) == ["float32[min(n, 2), 3]", "float32[n, 3]"]
    assert result["count"].value == (fs.parse_dim("(n + 1) // 2"),)


def test_rows_stack_along_a_new_axis():
    text = """(float[n, 3] x) => (float[] y) {
        rows = SplitToSequence <keepdims = 0> (x)
        y = ConcatFromSequence <axis = 1, new_axis = 1> (rows)
    }"""
    assert outputs(text) == ["float32[3, n]"]


def test_a_list_that_a_loop_fills():
    text = f"""(float[n, 2] x, float[t] ticks) => (float[] y) {NUMBERS} {{
        turns = Size (ticks)
        none = SequenceEmpty ()
        full = Loop (turns, yes, none) <
            body = turn (int64 i, bool going, seq(float[]) items) => (bool goes_on, seq(float[]) more) {{
                goes_on = Identity (going)
                more = SequenceInsert (items, x)
            }}
        >
        y = ConcatFromSequence <axis = 0> (full)
    }}"""
    assert outputs(text) == ["float32[n*t, 2]"]


def test_sequence_map_applies_its_body_to_each_item():
    text = """(float[n, 3] x) => (float[] y) {
        rows = SplitToSequence (x)
        wide = SequenceMap (rows) <
            body = each (float[] row) => (float[] both) { both = Concat <axis = 1> (row, row) }
        >
        y = ConcatFromSequence <axis = 0> (wide)
    }"""
    assert outputs(text) == ["float32[n, 6]"]


def test_a_sequence_as_an_input_is_fed_and_sized():
    text = """(seq(float[4, 2]) items) => (float[] y) {
        y = ConcatFromSequence <axis = 0, new_axis = 1> (items)
    }"""
    result = verified(text)
    assert result["y"].shape == (result["items"].length, 4, 2)


def test_a_position_past_the_end_is_a_fault():
    text = (
        f"(float[n] x) => (float[] y) {NUMBERS} {{ s = SequenceConstruct (x, x)  y = SequenceAt (s, two) }}"
    )
    with pytest.raises(fs.ModelError, match="outside the sequence"):
        fs.infer(parse(text))
    assert "foreseen" in fs.verify(parse(text), feeds={"x": np.ones(1, np.float32)}).trials[0].refusal


def test_a_shape_survives_an_optional():
    text = """(float[n, 2] x) => (float[] y, bool present) {
        maybe = Optional (x)
        present = OptionalHasElement (maybe)
        y = OptionalGetElement (maybe)
    }"""
    result = verified(text)
    assert (str(result["y"]), result["present"].value) == ("float32[n, 2]", (1,))


def test_an_optional_input_may_be_absent():
    text = """(optional(float[n, 2]) maybe, float[n, 2] fallback) => (float[] y) {
        present = OptionalHasElement (maybe)
        y = If (present) <
            then_branch = yes () => (float[] u) { u = OptionalGetElement (maybe) },
            else_branch = no () => (float[] v) { v = Identity (fallback) }
        >
    }"""
    result = verified(text, data=[{}, {"maybe": None}])
    assert (str(result["y"]), result["present"].value) == ("float32[n, 2]", None)


def test_zip_map_gives_one_map_for_each_row():
    text = """(float[n, 2] x) => (seq(map(string, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (x)
    }"""
    assert outputs(text) == ["sequence(n of map(string, float32[]))"]


def test_a_map_as_an_input():
    text = """(map(string, float) words) => (float[] y) {
        y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b", "c"]> (words)
    }"""
    assert str(fs.infer(parse(text))["y"]) == "float32[1, 3]"
    assert fs.verify(parse(text), feeds={"words": {"b": 0.5}})
