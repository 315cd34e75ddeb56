"""`nki-kernels model`"""

import contextlib
import importlib
import re
from typing import Annotated, Any

import typer
from rich.table import Table

from nki_kernels.cli import options
from nki_kernels.cli.progress import showing_progress
from nki_kernels.runtime.settings import current, using

GIB = 2**30
USUAL_PROMPT = 4096
WEIGHTS = ("bfloat16", "float16", "float32", "float8_e4m3", "int8")


def _count(name: str, text: str) -> Any:
    return typer.Option(name, min=1, max=2**24, help=text)


def command(
    name: Annotated[
        str,
        typer.Argument(metavar="NAME_OR_FOLDER", help="On Hugging Face, or with a config.json."),
    ],
    batch: Annotated[int, _count("--batch", "Sequences at once.")] = 1,
    prompt: Annotated[
        int | None,
        _count("--prompt", "Tokens of a prompt, and of a training sample. Default: 4096."),
    ] = None,
    context: Annotated[
        int | None, _count("--context", "Tokens in the cache at a decode step. Default: --prompt.")
    ] = None,
    ways: Annotated[int, _count("--tensor-parallel", "Logical cores that share the model.")] = 1,
    weights: Annotated[
        str | None,
        typer.Option(
            "--weights",
            help="bf16, fp16, fp32, or with bf16 activations fp8 or int8. "
            "Default: bf16, or fp8 if the config says so.",
        ),
    ] = None,
    target: options.Target = None,
    lnc: options.Lnc = None,
    as_json: options.Json = False,
) -> None:
    """Model a language model's prefill, decode and training, from its config alone."""
    dtype = None if weights is None else _weights(weights)
    with using("simulator", target, lnc):
        chip, degree = current().chip, current().lnc
        if ways > (most := chip.cores_per_host // degree):
            raise ValueError(f"--tensor-parallel is {ways}: a {chip.name} host has {most} cores")
        estimates = _imported()
        config = estimates.read_config(name)
        prompt, context = _lengths(config, estimates.most_positions(config), prompt, context)
        dtype = dtype or _stored_weights(config)
        model = estimates.Estimate(config, dtype, ways)
        room = chip.hbm_bytes(degree)
        _check_fit(model.weight_bytes, 0, room)
        _check_fit(model.weight_bytes, model.cache_bytes(batch, max(prompt, context)), room)

        steps = _steps(model, batch, prompt, context, room)
    found = {
        "model": name,
        "source": "modelled",
        "target": chip.name,
        "lnc": degree,
        "batch": batch,
    }
    found |= {"tensor_parallel": ways, "weights": dtype, "weight_bytes": model.weight_bytes}
    found |= {"hbm_bytes": room, "steps": steps}
    if as_json:
        print(options.to_json(found))
    else:
        _show(found)


def _weights(text: str) -> str:
    with contextlib.suppress(ValueError):
        if (dtype := options.parse_dtype(text)) in WEIGHTS:
            return dtype
    raise ValueError(f"--weights is {text!r}: use bf16, fp16, fp32, fp8 or int8")


def _stored_weights(config: Any) -> str:
    stored = getattr(config, "quantization_config", None)
    if not isinstance(stored, dict):
        return "bfloat16"
    if "load_with" in stored and stored.get("dtype") in WEIGHTS:  # from `quantize_linears`
        return stored["dtype"]
    if (method := stored.get("quant_method")) in _imported().FP8_METHODS:
        return "float8_e4m3"
    raise ValueError(
        f"the config's weights are quantized by {method!r}, which the kernels don't read: "
        "say with --weights what you would convert them to"
    )


def _imported() -> Any:
    try:
        return importlib.import_module("nki_kernels.torch.models.estimate")
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"this command needs {error.name}: in a checkout, pip install '.[transformers]'"
        ) from None


def _lengths(
    config: Any, longest: int | None, prompt: int | None, context: int | None
) -> tuple[int, int]:
    trained = getattr(config, "max_position_embeddings", None) or USUAL_PROMPT
    prompt = prompt or min(USUAL_PROMPT, trained)
    for option, length in (("--prompt", prompt), ("--context", context or prompt)):
        if longest and length > longest:
            raise ValueError(f"{option} is {length}, but the model has {longest} positions")
    return prompt, context or prompt


def _check_fit(weights: int, cache: int, room: int) -> None:
    if weights + cache > room:
        more = f" and {cache / GIB:,.1f} for the cache" if cache else ""
        remedy = "8-bit --weights" if weights > cache else "a smaller --batch or fewer tokens"
        raise ValueError(
            f"the model doesn't fit: a logical core has {room / GIB:.0f} GiB, and needs "
            f"{weights / GIB:,.1f} for weights{more}. "
            f"Try a larger --tensor-parallel, or {remedy}"
        )


def _steps(model: Any, batch: int, prompt: int, context: int, room: int) -> dict[str, Any]:
    work = {"prefill": (model.prefill, prompt, 0), "decode": (model.decode, context, 0)}
    if model.trains:
        work["training"] = model.train, prompt, model.optimizer_bytes
    steps = {}
    with showing_progress() as stages:
        for name, (run, length, state) in work.items():
            stages.begin(f"modelling {name}")
            steps[name] = _summary(run(batch, length), length, model.weight_bytes + state, room)
    return steps


def _summary(step: Any, length: int, fixed_bytes: int, room: int) -> dict[str, Any]:
    kernels: dict[str, dict[str, float]] = {}
    for row in step.launches.rows:
        entry = kernels.setdefault(row.op, {"launches": 0, "ms": 0.0})
        entry["launches"] += row.count * len(row.kernels)
        entry["ms"] += row.total_us / 1e3
    left, memory = step.launches.pytorch, fixed_bytes + step.kept_bytes
    return {
        "length": length,
        "ms": step.us / 1e3,
        "collectives_ms": step.collectives_us / 1e3,
        "tokens_per_second": step.tokens / step.us * 1e6,
        "peak_share": step.peak_share,
        "memory_bytes": memory,
        "fits": memory <= room,
        "kernels": kernels,
        "pytorch_operations": sum(each.count for each in left),
        "pytorch_bytes": sum(each.nbytes for each in left),
        "assumptions": sorted({x for row in step.launches.rows for x in row.report.assumptions}),
    }


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=None, pad_edge=False)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _show(found: dict[str, Any]) -> None:
    out, steps, ways = options.console(), found["steps"], found["tensor_parallel"]
    out.print(
        f"{found['model']}: batch {found['batch']}, weights in {found['weights']}, on {ways} "
        f"logical core{'s' * (ways > 1)} of {found['target']} at LNC {found['lnc']}\n"
        "Times are modelled, and leave out the host and what PyTorch computes.\n",
        soft_wrap=True,
    )
    times = _table(
        "", "length", "ms", "tokens/s", "of peak", "GiB a core", "PyTorch's ops", "its MB"
    )
    for name, step in steps.items():
        times.add_row(
            *(name, f"{step['length']:,}", f"{step['ms']:,.2f}"),
            *(f"{step['tokens_per_second']:,.0f}", f"{step['peak_share']:.0%}"),
            *(f"{step['memory_bytes'] / GIB:,.2f}", f"{step['pytorch_operations']:,}"),
            f"{step['pytorch_bytes'] / 1e6:,.0f}",
        )
    kernels = _table("ms (launches)", *steps)
    for op in dict.fromkeys(op for step in steps.values() for op in step["kernels"]):
        cells = (step["kernels"].get(op) for step in steps.values())
        kernels.add_row(op, *(f"{x['ms']:,.2f} ({x['launches']})" if x else "" for x in cells))
    if ways > 1:
        kernels.add_row("all-reduce", *(f"{x['collectives_ms']:,.2f}" for x in steps.values()))
    out.print(times, "", kernels, "", sep="\n")
    for note in _notes(found):
        out.print(note, soft_wrap=True)


def _notes(found: dict[str, Any]) -> list[str]:
    room, training = found["hbm_bytes"] / GIB, found["steps"].get("training")
    notes = [
        f"A logical core has {room:.0f} GiB. The weights take {found['weight_bytes'] / GIB:,.2f}, "
        "and the rest of a step's memory is the cache."
    ]
    if training is None:
        notes.append("Weights in 8 bits are frozen, so training is not modelled.")
    else:
        notes.append("In training the rest is gradients, Adam's state and saved activations.")
    if training and not training["fits"]:
        notes.append(
            "Training doesn't fit: shard its state, as FSDP does, or split the model more."
        )
    assumed = (text for step in found["steps"].values() for text in step["assumptions"])
    return notes + sorted({re.sub(r"^\S+:\d+: ", "Assumed: ", text) for text in assumed})
