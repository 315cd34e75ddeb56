"""What of a model still runs on PyTorch, and why."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from torch import jit, nn

from nki_kernels.torch.modules import check_model, multiplying_in_pytorch
from nki_kernels.torch.wrappers import home_of

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.ParameterList, nn.ParameterDict)
_WITHOUT_WORK = (*_CONTAINERS, nn.Identity, nn.Flatten, nn.Unflatten)


@dataclass(frozen=True)
class Finding:
    modules: str
    """Their name in the model, with * for an index."""
    kind: str
    """Their class."""
    count: int
    reason: str


class Explanation(list[Finding]):
    def __str__(self) -> str:
        lines = (
            f"{x.modules or 'the model'} ({f'{x.count} x ' * (x.count > 1)}{x.kind}): {x.reason}"
            for x in self
        )
        return "\n".join(lines) or "Every layer runs on the kernels."


def explain(model: nn.Module) -> Explanation:
    """The modules that PyTorch computes, or that can't be fused, each with the reason.

    It reads the model as it stands, and runs nothing. `profile` counts what a call leaves.
    """
    check_model(model)
    counts: dict[tuple[str, str, str], int] = {}
    for name, module, reason in _reasons(model):
        key = re.sub(r"(?<![^.])\d+(?![^.])", "*", name), type(module).__name__, reason
        counts[key] = counts.get(key, 0) + 1
    return Explanation(Finding(name, kind, n, why) for (name, kind, why), n in counts.items())


def _reasons(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    known: dict[nn.Module, list[str]] = {}
    if "transformers" in sys.modules:
        known = importlib.import_module("nki_kernels.torch.models.reasons").reasons_in(model)
    products = multiplying_in_pytorch(model)
    for name, module in model.named_modules():
        if module in known:
            yield from ((name, module, reason) for reason in known[module])
        elif name in products:
            yield name, module, _why_not_switched(module)
        elif isinstance(module, nn.Embedding):
            yield name, module, "PyTorch looks up its rows"
        elif reason := _why_left(module):
            yield name, module, reason


def _why_not_switched(module: nn.Module) -> str:
    is_stock = (
        type(module) in (nn.Linear, nn.MultiheadAttention) or type(module).__name__ == "Conv1D"
    )
    if is_stock and "forward" not in vars(module):
        return "it hasn't been switched: call use_kernels, also after adding an adapter"
    return "it has code of its own, so PyTorch computes its products"


def _why_left(module: nn.Module) -> str | None:
    own, kind = vars(module), type(module)
    if "_orig_mod" in module._modules:  # torch.compile's wrapper
        return None
    if isinstance(module, jit.ScriptModule):
        return "it is TorchScript, so PyTorch computes it"
    if own.get("forward") is not own.get("nki_split_forward"):
        return "its forward was replaced, so PyTorch computes whatever the new one does itself"
    forward = inspect.getattr_static(kind, "forward")
    ours = home_of(forward)[0] == "nki_kernels" or isinstance(module, nn.Linear)
    idle = any(forward is each.forward for each in _WITHOUT_WORK)
    if ours or idle or (isinstance(module, nn.Dropout) and not module.p):
        return None
    if not list(module.children()):
        return "there is no kernel for it, so PyTorch computes it"
    if list(module.parameters(recurse=False)):
        return "it has weights of its own, so PyTorch computes what it does with them"
    if kind.__module__.startswith("transformers."):  # That is said once, of its model.
        return None
    return "PyTorch computes what lies between its modules"
