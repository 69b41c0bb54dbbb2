"""The loop that trains a piece: the sums of piece.py, their gradient, and Adam's rule.

The derivative of Σ e log Z by an entry's θ is the count that the model *expects* for that entry, so

    ∂L/∂θ = expected - n

Reverse-mode differentiation finds the expected counts, going from long contexts to short ones. Write dZ and
d_gain for the derivatives of L by a normaliser and by a gain.

1. A node's own term of L gives it dZ = e / Z.
2. A node's Z is a term of each child's Z, so the children's dZ are added to its own.
3. An entry's d_gain is its node's dZ. A cross term adds its pair's dZ × (factor - 1) to that.
4. An entry's θ scales its own mass, and also the bases of the entries below it, in longer contexts. So it
   expects d_gain × mass, plus what those have passed up. It passes up that sum less d_gain × base.

Each derivative is written over the value that it belongs to.
"""

import numpy as np

from torchhw.lm.sparse.adam import PenalisedAdam
from torchhw.lm.sparse.compiled import COUNT, GRADIENT, WEIGHTS, Arrays
from torchhw.lm.sparse.penalty import BETAS, EPS
from torchhw.optim.recorded import CompiledRule, RecordedRule
from torchhw.runtime.intrinsics import stack_words, vector_at
from torchhw.runtime.jit import summing_helper
from torchhw.runtime.vector_math import exp32, log64

_SETTINGS = {"lr": 0.0, "betas": BETAS, "eps": EPS}
_recorded = RecordedRule.of(PenalisedAdam, _SETTINGS)
assert _recorded
_rule = CompiledRule(_recorded, "float32")
_begin, _advance, _update = _rule.begin, _rule.advance, _rule.update
_NUMBERS, _LR_PLACE, _RECORD_WORDS = _rule.numbers(_SETTINGS), _rule.lr_place, _rule.record_words
_ONE = np.uint64(1)


@summing_helper
def take_steps(piece: Arrays, taken: int, lrs: np.ndarray, losses: np.ndarray) -> int:
    """Go on from step `taken`. There is one more loss than there are step sizes."""
    size, address = len(piece.nodes), np.int64(piece.vectors.ctypes.data)
    weights = vector_at(address + 4 * size * WEIGHTS, size, np.float32)
    gradient = vector_at(address + 4 * size * GRADIENT, size, np.float32)
    counts = vector_at(address + 4 * size * COUNT, size, np.float32)
    record, numbers = (
        stack_words(_RECORD_WORDS),
        vector_at(stack_words(len(_NUMBERS)), len(_NUMBERS), np.float64),
    )
    for place in range(len(_NUMBERS)):
        numbers[place] = _NUMBERS[place]
    _begin(record, address, 4 * size, taken)

    (
        node_parents,
        endings,
        nodes,
        parents,
        scales,
        pairs,
        skip_gains,
        term_starts,
        term_entries,
        term_factors,
    ) = piece[:10]
    masses, gains, normalisers = piece.masses, piece.gains, piece.normalisers
    entry_count, node_count = np.uint64(size), np.uint64(len(normalisers))
    scaled_count, last_count = np.uint64(len(scales)), np.uint64(len(gains))
    for step in range(len(losses)):
        loss = 0.0
        for entry in range(entry_count):
            masses[entry] = exp32(weights[entry])  # its factor, so far
            loss -= np.float64(counts[entry]) * weights[entry]
        for node in range(node_count):
            normalisers[node] = 0
        normalisers[0] = piece.root[0]
        for entry in range(_ONE, entry_count):
            base = masses[parents[entry]] * (scales[entry] if entry < scaled_count else 1)
            masses[entry] = mass = base * masses[entry]
            normalisers[nodes[entry]] += mass - base
            if entry < last_count:
                gains[entry] = mass - base
        for pair in range(np.uint64(len(pairs))):
            total = skip_gains[pair]
            for term in range(term_starts[pair], term_starts[pair + _ONE]):
                total += gains[term_entries[term]] * (np.float64(term_factors[term]) - 1)
            normalisers[pairs[pair]] += total
        for node in range(_ONE, node_count):
            normalisers[node] += normalisers[node_parents[node]]
        for node in range(node_count):
            loss += endings[node] * log64(normalisers[node]) if endings[node] else 0.0
        losses[step] = loss
        if step == len(lrs):
            break

        for node in range(node_count):
            normalisers[node] = endings[node] / normalisers[node]
        for back in range(_ONE, node_count):
            normalisers[node_parents[node_count - back]] += normalisers[node_count - back]
        for entry in range(last_count):
            gains[entry] = 0
        for entry in range(entry_count):
            gradient[entry] = 0
        for pair in range(np.uint64(len(pairs))):
            d_normaliser = normalisers[pairs[pair]]
            for term in range(term_starts[pair], term_starts[pair + _ONE]):
                gains[term_entries[term]] += d_normaliser * (np.float64(term_factors[term]) - 1)
        for back in range(_ONE, entry_count):
            entry = entry_count - back  # type: ignore[assignment]
            d_gain = normalisers[nodes[entry]] + (gains[entry] if entry < last_count else 0)
            expected = d_gain * masses[entry] + gradient[entry]
            gradient[entry] = expected - counts[entry]
            parent = parents[entry]
            if parent:
                base = masses[parent] * (scales[entry] if entry < scaled_count else 1)
                gradient[parent] += expected - d_gain * base

        numbers[_LR_PLACE] = lrs[step]
        _advance(record, numbers)
        _update(record, np.int64(0), size)
    return 0
