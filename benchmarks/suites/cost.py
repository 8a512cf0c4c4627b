"""FLOPs and peak memory of real architectures, held against real runs on the CPU."""

import logging
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch._subclasses import FakeTensorMode

import foreshape as fs
from benchmarks.exporting import BUILDERS, Flat
from benchmarks.exports import EXPORTS, exported_models, feeds
from benchmarks.support import best_cpu_time, print_table
from foreshape.dims import substitute, substitute_in
from tests.support.real_cost import inference_peak, real_flops, training_peak

LARGER = {"batch": 5, "seq": 24, "past": 16, "total": 40, "samples": 1600}


def run() -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    print("Each model at two sizes. One symbolic result gives both; errors are against the real run.\n")
    header = ["Model", "FlopCounterMode", "Module", "ONNX export", "Peak, inference", "Peak, training"]
    print_table([*header, "Cost (ms)", "Fake run and count (ms)"], _rows())


def _rows() -> Iterator[Sequence[object]]:
    for name, path in exported_models().items():
        export = EXPORTS[name]
        module = Flat(BUILDERS[name.rpartition("-")[0]](), list(export.inputs)).eval()
        if name.startswith(
            ("bert", "roberta", "vit")
        ):  # the export leaves out the pooler, which it does not use
            module.model.pooler = None
        if name.startswith("wav2vec2"):  # in training it would mask frames and skip layers by chance
            module.model.config.apply_spec_augment, module.model.config.layerdrop = False, 0
        types = {input_name: fs.Tensor(*each) for input_name, each in export.inputs.items()}
        sizes = [export.sizes, {size: LARGER.get(size, number) for size, number in export.sizes.items()}]
        examples = [tuple(map(torch.from_numpy, feeds(name, each).values())) for each in sizes]
        with torch.no_grad():
            flops = [real_flops(lambda: module(*each)) for each in examples]  # noqa: B023
        result = fs.infer(module, inputs=types, hints=export.sizes)
        inferring = _errors(result, "peak_bytes", sizes, [inference_peak(module, *e) for e in examples])
        yield (
            name,
            " and ".join(f"{each:,}" for each in flops),
            _errors(result, "flops", sizes, flops),
            _errors(fs.infer(path), "flops", sizes, flops),
            inferring,
            *_training_and_times(module, types, sizes, examples),
        )


def _training_and_times(module, types, sizes, examples) -> Sequence[object]:
    def count_ours() -> None:
        cost = fs.infer(module, inputs=types, dims=sizes[0]).cost()
        _ = cost.flops, cost.peak_bytes

    def count_theirs() -> None:
        with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
            real_flops(lambda: module(*examples[0]))

    times = [1e3 * best_cpu_time(each, repeats=2) for each in (count_ours, count_theirs)]
    trained = fs.infer(module, inputs=types, hints=sizes[0], train="adamw")
    return _errors(trained, "peak_bytes", sizes, [training_peak(module, *each) for each in examples]), *times


def _errors(result: fs.Result, figure: str, sizes: Sequence[dict[str, int]], real: Sequence[int]) -> str:
    """Outside its guards, a result is worked out again."""
    texts = []
    for each, wanted in zip(sizes, real):
        holds = all(substitute_in(guard.condition, each) is True for guard in result.guards)
        found = substitute(getattr((result if holds else result.bind(each)).cost(), figure), each)
        texts.append(
            "equal"
            if found == wanted
            else f"{found / wanted - 1:+.2%}"
            if isinstance(found, int)
            else "unknown"
        )
    return " and ".join(dict.fromkeys(texts))
