"""Bad and hostile .pt2 files get a clear error, and nothing in them runs."""

import contextlib
import copy
import io
import json
import pickle
import random
import zipfile

import pytest
import torch

import foreshape as fs
from foreshape.errors import ForeshapeError, UsageError
from foreshape.torch import archive

pytestmark = pytest.mark.filterwarnings("ignore")

GRAPH = "models/model.json"
ODDITIES = [
    None,
    -1,
    0,
    3,
    1 << 62,
    1 << 70,
    0.5,
    True,
    "",
    "x",
    "é\0",
    [],
    [[]],
    {},
    {"as_int": -7},
    {"as_none": True},
]


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 6)

    def forward(self, x):
        with torch.no_grad():
            left, right = self.layer(x).split(3, 1)
        y = torch.cond(x.sum() > 0, lambda a: a + 1, lambda a: a * 2, (left,))
        return torch.cat([y, right]).view(x.shape[0] * 2, 3)[:, torch.tensor([0, 2])]


@pytest.fixture(scope="module")
def members():
    saved, shapes = io.BytesIO(), ({0: torch.export.Dim("n", max=99)},)
    torch.export.save(torch.export.export(Small(), (torch.ones(5, 4),), dynamic_shapes=shapes), saved)
    with zipfile.ZipFile(saved) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


@pytest.fixture
def infer(members, tmp_path):
    def with_changes(changes):
        with zipfile.ZipFile(tmp_path / "model.pt2", "w") as file:
            for name, data in (members | changes).items():
                if data is not None:
                    file.writestr(f"model/{name}", data)
        return fs.infer(tmp_path / "model.pt2")

    return with_changes


def edited(members, old, new):
    assert old.encode() in members[GRAPH]
    return {GRAPH: members[GRAPH].replace(old.encode(), new.encode())}


def test_no_weight_or_sample_is_read(members, infer):
    unread = {name: None for name in members if "weight_" in name or "sample_inputs" in name}
    assert str(infer(unread).outputs) == "[float32[2*x_0, 2]]"


def test_nothing_in_a_file_runs(members, infer, tmp_path):
    trace = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return open, (str(trace), "w")

    config = "data/constants/model_constants_config.json"
    pickled = {
        name: pickle.dumps(Payload()) for name in members if name.startswith("data/") and "config" not in name
    }
    assert infer(pickled | {config: members[config].replace(b'"use_pickle": false', b'"use_pickle": true')})
    code = f"open('{trace}', 'w')"
    assert infer(edited(members, '"expr_str": "', f'"expr_str": "{code} or '))
    assert infer(edited(members, '"guards_code": [', f'"guards_code": ["{code}"], "others": ['))
    saving = json.loads(members[GRAPH])
    inputs = [{"name": "", "arg": each} for each in ({"as_tensor": {"name": "x"}}, {"as_string": str(trace)})]
    for target in ("torch.ops.aten.save.default", "torch.save"):
        node = {"target": target, "inputs": inputs, "outputs": [], "metadata": {}}
        saving["graph_module"]["graph"]["nodes"].append(node)
    assert infer({GRAPH: json.dumps(saving)})
    assert not trace.exists()


def test_an_operator_whose_library_is_not_loaded_has_its_recorded_shapes(members, infer):
    result = infer(edited(members, "torch.ops.aten.cat.default", "torch.ops.elsewhere.join.default"))
    assert result.bind(x_0=7).outputs[0].shape == (14, 2)
    assert "elsewhere::join" in str(*result.assumptions)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (None, "holds no exported program"),
        (b"{", "malformed"),
        (b"\xff\xfe\xfd", "malformed"),
        (b"[" * 100_000, "malformed"),
        (b'{"schema_version": {"major": 9}}', "version 9"),
        (b'{"schema_version": {"major": 8}}', "'graph_module' is missing"),
    ],
    ids=range(6),
)
def test_a_bad_graph_is_refused_with_its_cause(infer, graph, cause):
    with pytest.raises(UsageError, match=cause):
        infer({GRAPH: graph})


def test_what_is_no_archive_is_refused(tmp_path):
    (tmp_path / "text.pt2").write_text("hello")
    for name, cause in (("text.pt2", "not a whole .pt2 archive"), ("absent.pt2", "No such file")):
        with pytest.raises(UsageError, match=cause):
            fs.infer(tmp_path / name)


def test_a_graph_past_the_limit_is_not_unpacked(infer, monkeypatch):
    monkeypatch.setattr(archive, "MAX_JSON_BYTES", 1000)
    with pytest.raises(UsageError, match="past the limit of 1,000"):
        infer({})


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree if isinstance(tree, dict) else ():
        yield tree, key
        yield from places(tree[key])


def mutated(text, chance):
    tree = json.loads(text)
    slots = [*places(tree)]
    for _ in range(chance.randint(1, 3)):
        (holder, key), (other, other_key) = chance.choices(slots, k=2)
        alike = [each[name] for each, name in slots if name == key]
        holder[key] = copy.deepcopy(
            chance.choice([chance.choice(ODDITIES), other[other_key], chance.choice(alike)])
        )
    return json.dumps(tree)


def test_fuzzed_graphs_give_a_result_or_a_clear_error(members, infer):
    chance, endings = random.Random(0), set()
    for name in chance.choices([each for each in members if each.endswith(".json")] + [GRAPH] * 7, k=150):
        try:
            endings.add(type(infer({name: mutated(members[name], chance)})).__name__)
        except ForeshapeError as error:
            endings.add(type(error).__name__)
    assert endings == {"Result", "UsageError", "ModelError"}


def test_damaged_bytes_give_a_result_or_a_clear_error(infer, tmp_path):
    chance, path, expected = random.Random(0), tmp_path / "model.pt2", infer({}).outputs
    whole = path.read_bytes()
    for _ in range(50):
        data = bytearray(whole)
        data[-chance.randrange(1, 1500)] = chance.randrange(256)
        path.write_bytes(data[: chance.choice([None, None, -chance.randrange(1, 99)])])
        with contextlib.suppress(UsageError):
            assert fs.infer(path).outputs == expected
