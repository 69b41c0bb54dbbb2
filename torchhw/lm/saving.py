"""A language model's file. docs/reference/limits.md describes the format."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from torchhw.errors import InputError, require_count
from torchhw.lm.features import blocks_of, context_of
from torchhw.lm.recall.weights import MAX_RECALL, UNKNOWN_RARITY, WEIGHTS, Recall
from torchhw.lm.scoring.mixture import MAX_PARTS, Mixture, Part
from torchhw.lm.scoring.spelling import SPELLING_CONTEXT, Spelling
from torchhw.lm.scoring.trained import Trained
from torchhw.lm.sparse.trie import ROOT, Trie, check_trie, token_type
from torchhw.lm.sparse.weights import SparseWeights
from torchhw.lm.text.tokenize import decoded, encoded
from torchhw.lm.text.vocabulary import BOUNDARY, BOUNDARY_ID, TIDYING, Vocabulary
from torchhw.storage.files import PathLike
from torchhw.storage.model_file import VERSIONS, checked_numbers, checked_setting, open_model, write_model

if TYPE_CHECKING:
    from torchhw.lm.dense.model import LinearLM

Arrays = dict[str, Any]  # of numpy's, or `Streamed` ones
_SPELLING = "spelling."  # before the names of the spelling model's arrays
_ROUNDING = 1e-3  # far more than float32 loses in the logarithm of a normaliser


def save_model(path: PathLike, mixture: Mixture, facts: dict[str, Any]) -> None:
    vocabulary = mixture.vocabulary
    settings: dict[str, Any] = {
        "unit": vocabulary.unit,
        "end": vocabulary.end,
        "exact": vocabulary.exact,
        **facts,
    }
    settings |= {name: bool(getattr(vocabulary, name)) for name in TIDYING}
    arrays = {"vocabulary": _array_of(vocabulary.tokens[1:])}
    if written := [form for forms in vocabulary.written_forms.values() for form in forms]:
        arrays["written_forms"] = _array_of(written)
    if mixture.only:
        write_model(path, "lm", settings | _settings_of(mixture.only), arrays | _model_arrays(mixture.only))
        return
    settings["weights"] = mixture.weights
    settings["parts"] = [_settings_of(part.model) | {"weight": part.weight} for part in mixture.parts]
    for number, part in enumerate(mixture.parts):
        own = _model_arrays(part.model) | {"ids": part.ids, "log_shares": part.log_shares}
        arrays |= _prefixed(f"part{number}.", own)
    write_model(path, "lm", settings, arrays)


def _settings_of(model: Trained) -> dict[str, Any]:
    return {
        "sparse": model.is_sparse,
        "features": model.features,
        "context": int(model.context),
        "recall": int(model.recall.length) if model.recall else 0,
        "from_arpa": model.from_arpa,
    }


def _model_arrays(model: Trained) -> Arrays:
    arrays: Arrays
    if model.pieces:
        arrays = {**model.pieces.streamed()}
    elif model.sparse:
        arrays = _arrays_of(model.sparse)
    else:
        arrays = {name: tensor.cpu().numpy() for name, tensor in model.module.state_dict().items()}
    arrays["vocabulary"] = _array_of(model.vocabulary.tokens[1:])
    characters, spelling = model.spelling
    arrays |= _prefixed(_SPELLING, _arrays_of(spelling) | {"vocabulary": _array_of(characters.tokens[1:])})
    if model.recall:
        arrays |= {"recall.weight": model.recall.weights, "recall.rarities": model.recall.rarities}
    return arrays


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _arrays_of(sparse: SparseWeights) -> Arrays:
    return {**sparse.trie._asdict(), "weight": sparse.weights, "totals": sparse.normalisers}


def _array_of(words: Sequence[str]) -> np.ndarray:
    return np.frombuffer(encoded("\n".join(words)), np.uint8)


def load_model(path: PathLike, mapped: bool) -> tuple[Mixture, bool, float | None]:
    """Return the model, whether its <unk> was added to the training text, and its training loss."""
    with open_model(path, "lm", mapped) as (version, settings, arrays):
        setting = partial(checked_setting, settings)
        tidying = {name: setting(name, bool) for name in TIDYING} if version > 1 else {}
        tokens, forms = _tokens_in(arrays["vocabulary"]), _written_forms_in(arrays)
        end, exact = (setting("end", int, NoneType), setting("exact", bool)) if version > 3 else (None, False)
        if end is not None and (end < 0 or tokens[end] != ("0" if end else BOUNDARY)):
            raise ValueError("its end id does not match its vocabulary")
        vocabulary = Vocabulary(
            tokens, setting("unit", str), **tidying, written_forms=forms, end=end, exact=exact
        )
        if "parts" in settings:
            mixture = _mixture_in(settings, arrays, vocabulary)
        else:
            mixture = Mixture.of_one(_model_in(settings, arrays, vocabulary, version))
        loss = setting("training_loss", float, int, NoneType)
        return mixture, setting("added_unknown", bool), None if loss is None else float(loss)


def _model_in(settings: dict[str, Any], arrays: Arrays, vocabulary: Vocabulary, version: int) -> Trained:
    setting = partial(checked_setting, settings)
    features, size = setting("features", str), len(vocabulary)
    context = context_of(blocks_of(features, setting("context", int)))
    from_arpa = version > 2 and setting("from_arpa", bool)
    source: LinearLM | SparseWeights
    if setting("sparse", bool):
        tree = arrays if version > 1 else _as_version_2(arrays, size, context)
        source = _sparse_in(tree, "", size, context, from_arpa)
    else:
        source = _dense_module(arrays, size, features, context)
    spelling = _spelling_in(arrays) if version > 1 else None
    has_recall = "recall.weight" in arrays or settings.get("recall", 0) != 0
    recall = _recall_in(arrays, setting("recall", int), vocabulary) if has_recall else None
    return Trained(vocabulary, source, features, recall, spelling, from_arpa=from_arpa)


def _mixture_in(settings: dict[str, Any], arrays: Arrays, vocabulary: Vocabulary) -> Mixture:
    parts, size = [], len(vocabulary)
    require_count("its number of parts", len(checked_setting(settings, "parts", list)), 2, MAX_PARTS)
    for number, own_settings in enumerate(settings["parts"]):
        prefix = f"part{number}."
        own = {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
        own_vocabulary = replace(vocabulary, tokens=_tokens_in(own["vocabulary"]))
        ids, log_shares = own["ids"], checked_numbers(own["log_shares"], (size + 1,), allow_minus_inf=True)
        are_own = ids.dtype == np.int32 and ids.shape == (size,) and ids[BOUNDARY_ID] == BOUNDARY_ID
        are_in_range = ids.min() >= 0 and ids.max() < len(own_vocabulary) and log_shares.max() <= 0
        agree_on_unknown = vocabulary.unknown is None or own_vocabulary.unknown is not None
        if not (are_own and are_in_range and agree_on_unknown):
            raise ValueError("a part of its mixture does not match its vocabulary")
        model = _model_in(own_settings, own, own_vocabulary, VERSIONS["lm"])
        weight = checked_setting(own_settings, "weight", float)
        parts.append(Part(model, weight, ids, log_shares.astype(float)))
    for weights in (np.array(settings["weights"], float), np.array([part.weight for part in parts])):
        if not (weights.min() >= 0 and abs(weights.sum() - 1) < _ROUNDING):
            raise ValueError("the weights of its mixture do not add up to 1")
    return Mixture(vocabulary, parts, settings["weights"])


def _tokens_in(array: np.ndarray) -> tuple[str, ...]:
    return (BOUNDARY, *decoded(array.tobytes()).split("\n"))


def _written_forms_in(arrays: Arrays) -> dict[str, list[str]]:
    forms: dict[str, list[str]] = {}
    if "written_forms" in arrays:
        for form in decoded(arrays["written_forms"].tobytes()).split():
            forms.setdefault(unicodedata.normalize("NFC", form), []).append(form)
    return forms


def _kernel_numbers(array: np.ndarray, shape: tuple[int, ...], allow_minus_inf: bool = False) -> np.ndarray:
    """Check an array, and widen it to float32 if need be, because the kernels cannot read float16."""
    checked_numbers(array, shape, allow_minus_inf)
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)


def _sparse_in(
    arrays: Arrays, prefix: str, size: int, context: int, from_arpa: bool = False
) -> SparseWeights:
    trie = Trie(*(arrays[prefix + name] for name in Trie._fields))
    check_trie(trie, size, context)
    weights = _kernel_numbers(arrays[prefix + "weight"], trie.outcomes.shape, allow_minus_inf=True)
    normalisers = _kernel_numbers(arrays[prefix + "totals"], trie.tokens.shape)
    # Normalisers are sums of exponentials, so they are positive, and the root's follows from the bias. A skip
    # node holds a sum of gains instead, which may be negative. A model from ARPA has 1 at the root.
    log_root_normaliser = 0.0 if from_arpa else np.logaddexp.reduce(weights[:size], dtype=np.float64)
    are_positive = normalisers[ROOT] > 0 and normalisers[trie.last_nodes.start :].min() > 0
    if not are_positive or abs(np.log(normalisers[ROOT]) - log_root_normaliser) > _ROUNDING:
        raise ValueError("its totals do not match its weights")
    return SparseWeights.of(trie, weights, normalisers, context)


def _as_version_2(arrays: Arrays, size: int, context: int) -> Arrays:
    """Convert the arrays of format 1, which had four bytes for every token and no normalisers."""
    import torch

    from torchhw.lm.sparse.loss import TreeSums
    from torchhw.lm.sparse.whole_tree import WholeTree

    narrow = {name: arrays[name].clip(max=size).astype(token_type(size)) for name in ("tokens", "outcomes")}
    trie = Trie(*((arrays | narrow)[name] for name in Trie._fields))
    check_trie(trie, size, context)
    weights = _kernel_numbers(arrays["weight"], trie.outcomes.shape, allow_minus_inf=True)
    totals = TreeSums(WholeTree.uncounted(trie), torch.device("cpu")).normalisers(
        torch.from_numpy(weights.copy())
    )
    return {**trie._asdict(), "weight": weights, "totals": totals.numpy().astype(weights.dtype)}


def _spelling_in(arrays: Arrays) -> Spelling:
    characters = Vocabulary(_tokens_in(arrays[_SPELLING + "vocabulary"]), "char")
    return Spelling(characters, _sparse_in(arrays, _SPELLING, len(characters), SPELLING_CONTEXT))


def _recall_in(arrays: Arrays, length: int, vocabulary: Vocabulary) -> Recall:
    require_count("recall", length, 1, MAX_RECALL)
    rarities, unknown = arrays["recall.rarities"], vocabulary.unknown or BOUNDARY_ID
    has_each_token = rarities.dtype == np.uint8 and rarities.shape == (len(vocabulary),)
    if not has_each_token or rarities.max() >= UNKNOWN_RARITY or "totals" not in arrays:
        raise InputError("its recall does not match the rest")
    return Recall(length, _kernel_numbers(arrays["recall.weight"], (WEIGHTS,)), rarities, unknown)


def _dense_module(arrays: Arrays, size: int, features: str, context: int) -> "LinearLM":
    import torch

    from torchhw.lm.dense.model import LinearLM

    module = LinearLM(size, features, context, bias="bias" in arrays, device="cpu")
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    state = {  # θ* may hold -inf
        name: torch.from_numpy(checked_numbers(arrays[name], shape, allow_minus_inf=True).copy())
        for name, shape in shapes.items()
    }
    module.load_state_dict(state, assign=True)
    return module
