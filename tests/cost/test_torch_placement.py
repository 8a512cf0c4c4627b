"""Devices, copies and syncs of PyTorch code. Where there is a GPU, the same cases are held against it."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

import foreshape as fs
from foreshape.torch import dry_run

# Each takes four floats on the GPU and two indices on the CPU; then come its copies, and whether it syncs.
CASES = {
    "arithmetic": (lambda x, i: (x * 2).softmax(0), [], False),
    "shape": (lambda x, i: x.view(x.shape[0] // 2, 2), [], False),
    "cpu scalar": (lambda x, i: x * i[0], [], False),
    "item": (lambda x, i: x.new_full((2,), torch.ones_like(x).sum().item()), [("device-to-host", 4)], True),
    "to the host": (lambda x, i: x.cpu(), [("device-to-host", 16)], True),
    "to the device": (lambda x, i: i.to(x.device), [("host-to-device", 16)], True),
    "overlapped": (lambda x, i: i.to(x.device, non_blocking=True), [("host-to-device", 16)], False),
    "converted": (lambda x, i: i.to(x.device, torch.float16), [("host-to-device", 4)], True),
    "copy into": (lambda x, i: x[:2].clone().copy_(i), [("host-to-device", 8)], True),
    "literal": (lambda x, i: x + torch.tensor([1.0], device=x.device), [("host-to-device", 4)], True),
    "cpu indices": (lambda x, i: x[i], [("host-to-device", 16)], True),
    "mask": (lambda x, i: x[x > 0], [], True),
    "masked fill": (lambda x, i: x.masked_fill(x > 0, 0), [], False),
    "where": (lambda x, i: torch.where(x > 0, x, 0), [], False),
    "nonzero": (lambda x, i: x.nonzero(), [], True),
    "unique": (lambda x, i: x.unique(), [], True),
    "repeats": (lambda x, i: x.repeat_interleave(x.long()), [], True),
    "sized repeats": (lambda x, i: x.repeat_interleave(x.long(), output_size=4), [], False),
}


def arguments():
    return torch.ones(4, device="cuda"), torch.zeros(2, dtype=torch.int64)


def dry(function):
    with dry_run() as run:
        device = function(*arguments()).device
    return run.result.place("cuda"), device


@pytest.mark.parametrize("name", CASES)
def test_copies_and_syncs(name):
    function, copies, syncs = CASES[name]
    placement, _ = dry(function)
    assert [(each.stream, each.bytes) for each in placement.copies] == copies
    assert bool(placement.syncs) == syncs


@pytest.mark.parametrize(
    "name", [name for name, (_, copies, _) in CASES.items() if not copies or name == "item"]
)
def test_what_syncs_without_a_transfer_is_what_fake_tensors_cannot_know(name):
    function, _, syncs = CASES[name]
    with FakeTensorMode():
        try:
            function(torch.empty(4), torch.empty(2, dtype=torch.int64))
            needs_data = False
        except (DataDependentOutputException, DynamicOutputShapeException):
            needs_data = True
    assert needs_data == syncs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("name", CASES)
def test_against_a_real_gpu(name):
    function, given = CASES[name][0], arguments()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            device = function(*given).device
        finally:
            torch.cuda.set_sync_debug_mode("default")
    placement, claimed = dry(function)
    assert claimed == device
    assert bool(placement.syncs) == any("called a synchronizing" in str(each.message) for each in caught)


def test_mixed_devices_raise():
    with dry_run(), pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_a_sync_names_its_line():
    placement, _ = dry(CASES["nonzero"][0])
    assert "test_torch_placement.py" in placement.syncs[0].node.location


class Reading(torch.nn.Linear):
    def forward(self, x):
        positions = torch.arange(x.shape[0], device=x.device)
        return super().forward(x)[: torch.ones_like(x[0]).long().tolist()[0]] + positions.sum()


def test_a_module_on_the_cpu_is_placed_as_if_it_were_moved():
    result = fs.infer(Reading(4, 4), inputs={"x": "float32[n, 4]"})
    placement = result.place("cuda:1")
    assert {placement.devices[name] for name in ("x", "weight", *result.inference.graph.outputs)} == {
        "cuda:1"
    }
    assert [(each.stream, each.bytes) for each in placement.copies] == [("device-to-host", 32)]
    pinned = result.place("cuda", {"x": "cpu", "addmm": "cuda:1"})
    assert ("x", "cpu", "cuda:1") in [each[:3] for each in pinned.copies]


def test_an_optimiser_counts_its_steps_on_the_host():
    placement = fs.infer(torch.nn.Linear(4, 4), inputs=["float32[2, 4]"], train="adam").place()
    assert (placement.copies, placement.syncs) == ([], [])
    assert placement.capturable is False  # as PyTorch has it, unless the optimiser is told `capturable`


def test_sizes_in_an_exported_program_are_passed_by_value():
    class Sized(torch.nn.Module):
        def forward(self, x):
            return x.reshape(x.shape[0] * 2, -1) * x.shape[0] + torch.arange(x.shape[0] * 2)[:, None]

    program = torch.export.export(Sized(), (torch.ones(3, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    placement = fs.infer(program).place()
    assert (placement.copies, placement.syncs, placement.capturable) == ([], [], True)
    assert {each.device for each in placement.nodes if "sym_size" in each.node.call.name} == {"cpu"}
