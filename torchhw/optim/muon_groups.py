"""Sorting a model's parameters for Muon: its hidden matrices take that rule, and the rest take AdamW's."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from torchhw.errors import InputError
from torchhw.runtime.torch_private import is_flat_shard

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def groups_of(
    model: nn.Module, adamw: str | Iterable[str], muon: str | Iterable[str]
) -> list[dict[str, Any]]:
    """A group of the hidden matrices, and one of everything else. `adamw` and `muon` are patterns of names.

    A rare model needs more: one for each further way of holding matrices, and one for any norm or bias that
    is not a vector.
    """
    names = {param: name for name, param in model.named_parameters()}
    if any(map(is_flat_shard, names)):
        raise InputError("the first FSDP flattens the matrices that Muon needs; use FSDP2's fully_shard")
    matrices = _matrices(model)
    to_adamw, to_muon = _matching(model, "adamw", adamw), _matching(model, "muon", muon)
    if wrong := [name for x, name in names.items() if x in to_muon and x in to_adamw]:
        raise InputError(f"{wrong[0]!r} matches a pattern of both adamw and muon")
    if to_muon and to_muon.isdisjoint(matrices):
        raise InputError("the patterns of muon match no matrix, and no filters")
    undecayed = _inside(model, nn.LayerNorm, nn.RMSNorm) | {
        x for x, name in names.items() if "bias" in _last(name)
    }
    embeddings = _inside(model, nn.Embedding, nn.EmbeddingBag) | {
        x for x, name in names.items() if "emb" in _last(name) or "lora_embedding" in name
    }
    not_hidden = undecayed | embeddings
    not_hidden |= _output_layers(model, {x: form for x, form in matrices.items() if x not in not_hidden})
    not_hidden = (not_hidden | to_adamw) - to_muon
    hidden = {x: form for x, form in matrices.items() if x not in not_hidden}
    if not any(param.requires_grad for param in hidden):
        raise InputError(
            "no trained weight of this model is a hidden matrix, so Muon would be AdamW; use AdamW, or name "
            'the matrices with muon=["pattern"]'
        )

    first_form = next(filter(None, hidden.values()), None)  # a plain matrix can join any form
    sorted_by: dict[tuple[tuple[str, Any], ...], list[tuple[str, Tensor]]] = defaultdict(list)
    for param in sorted(names, key=lambda param: param not in hidden):
        options: dict[str, Any] = {"use_muon": False, "decay_vectors": False}
        if param in hidden:
            options = {"use_muon": True, "matrices": hidden[param] or first_form}
        elif param in undecayed and param.dim() > 1:
            options["weight_decay"] = 0.0
        sorted_by[tuple(options.items())].append((names[param], param))
    return [{"params": params, **dict(options)} for options, params in sorted_by.items()]


def _matrices(model: nn.Module) -> dict[Tensor, str | None]:
    """Each parameter that can be orthogonalised, with the value of `matrices` that it needs."""
    filters, transposed = _inside(model, *_CONVOLUTIONS), _inside(model, *_TRANSPOSED)
    found: dict[Tensor, str | None] = {}
    for param in (param for param in model.parameters() if param.dim() > 1 and not param.is_complex()):
        if param.dim() > 2 and (param in filters or param in transposed):
            if param.numel() > max(param.shape):  # the gain of a weight norm is a vector in three dimensions
                found[param] = "filters" if param in filters else "transposed filters"
        elif min(param.shape) > 1:  # unlike a class token, or one row of positions
            found[param] = None if param.dim() == 2 else "stack" if param.dim() == 3 else "filters"
    return found


def _output_layers(model: nn.Module, matrices: dict[Tensor, str | None]) -> set[Tensor]:
    """The parameters of each layer that a `get_output_embeddings()` names, and of the last other one."""
    answers = {x: x.get_output_embeddings() for x in model.modules() if hasattr(x, "get_output_embeddings")}  # type: ignore[operator]
    named = {module: layer for module, layer in answers.items() if layer is not None}
    # A wrapper may pass the question on to the model inside it, and still have a head of its own.
    innermost = [x for x in named if sum(inner in named for inner in x.modules()) == 1]
    accounted_for = {param for module in innermost for param in module.parameters()}
    found = {param for layer in named.values() for param in layer.parameters()}
    linear = _inside(model, nn.Linear)  # a head with one output is no matrix, but it is the last layer
    others = [x for x in model.parameters() if (x in matrices or x in linear) and x.dim() > 1]
    last = next((x for x in reversed(others) if x not in accounted_for), None)
    if last is None or matrices.get(last) == "stack" or last in _inside(model, nn.RNNBase, nn.RNNCellBase):
        return found
    # LoRA wraps a layer together with its adapters, and keeps the layer itself as `base_layer`.
    wrapped = (set(module.parameters()) for module in model.modules() if hasattr(module, "base_layer"))
    return found.union([last], *(layer for layer in wrapped if last in layer))


def _matching(model: nn.Module, option: str, patterns: str | Iterable[str]) -> set[Tensor]:
    named = list(model.named_parameters(remove_duplicate=False))
    found: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := {param for name, param in named if fnmatchcase(name, pattern)}):
            raise InputError(
                f"{option}: {pattern!r} matches no parameter; their names are like {named[-1][0]!r}"
            )
        found |= matches
    return found


def _inside(model: nn.Module, *kinds: type[nn.Module]) -> set[Tensor]:
    return {param for module in model.modules() if isinstance(module, kinds) for param in module.parameters()}


def _last(name: str) -> str:
    return name.rpartition(".")[2]
