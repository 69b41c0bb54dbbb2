"""The textbook model: an `nn.Linear` over ψ(context)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchhw.errors import InputError
from torchhw.lm.counts import Counts
from torchhw.lm.features import FeatureMap
from torchhw.lm.text import Corpus
from torchhw.runtime.ranks import ALONE, Ranks

MAX_DENSE_WEIGHTS = 2**28  # 1 GiB of float32; training needs four times that
LOGITS_AT_ONCE = 2**22


def require_dense_fits(features: FeatureMap) -> None:
    if (weights := features.size * features.vocab_size) > MAX_DENSE_WEIGHTS:
        raise InputError(
            f"a dense {features.name} model of {features.vocab_size:,} tokens has {weights:,} weights, "
            f"too large for the limit of {MAX_DENSE_WEIGHTS:,}; use the sparse model, or characters"
        )


def pooled(own_term: Callable[[], Tensor], model: nn.Module, ranks: Ranks) -> Callable[[], Tensor]:
    """From each rank's term of a loss, the whole loss, whose gradient is the whole gradient."""

    def whole() -> Tensor:
        parameters = list(model.parameters())
        with torch.enable_grad():
            term = own_term()
            gradients = torch.autograd.grad(term, parameters)
        loss = term.detach()
        ranks.add_up(loss, *gradients)
        tangent = sum((parameter * gradient).sum() for parameter, gradient in zip(parameters, gradients))
        return loss + (tangent - tangent.detach())  # type: ignore[union-attr]

    return own_term if ranks.size == 1 else whole


class LinearLM(nn.Linear):
    """`p(next | context) = softmax(θᵀ ψ(context))`, with θᵀ as `weight`. It starts at zero: uniform.

    `features` is "onehot", "concat", "outer", or "all" with `context` tokens.
    """

    def __init__(
        self,
        vocab_size: int,
        features: str = "onehot",
        context: int | None = None,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.feature_map = FeatureMap.of(features, vocab_size, context)
        require_dense_fits(self.feature_map)
        self.vocab_size, self.features, self.context = vocab_size, features, self.feature_map.context
        super().__init__(self.feature_map.size, vocab_size, bias, device, dtype)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        """Logits for integer contexts of shape (..., context) in reading order, or for a float ψ."""
        if not input.is_floating_point():
            columns = self._gather(self.feature_map.indices(input))
            return columns.T.contiguous().view(*input.shape[:-1], self.vocab_size)
        if input.shape[-1:] != (self.in_features,):
            raise InputError(
                f"a float input is ψ and must have shape (..., {self.in_features}); got "
                f"{tuple(input.shape)}. Token ids must be integers"
            )
        finite = self.weight.clamp(
            min=torch.finfo(self.weight.dtype).min
        )  # θ* may hold -inf; 0 × -inf is NaN
        return nn.functional.linear(input, finite, self.bias)

    def _gather(self, indices: list[Tensor]) -> Tensor:
        """Logits as (outcome, example): the sum of the columns where ψ is 1."""
        first, *rest = (self.weight.gather(1, index.expand(self.vocab_size, -1)) for index in indices)
        logits = sum(rest, first)
        return logits if self.bias is None else logits + self.bias[:, None]

    @torch.no_grad()
    def load_theta(self, theta: Tensor) -> "LinearLM":
        """Take θ, of shape (features, outcomes), as the weights."""
        if theta.shape != self.weight.T.shape:
            raise InputError(f"θ must have shape {tuple(self.weight.T.shape)}; got {tuple(theta.shape)}")
        self.weight.copy_(theta.T)
        return self

    def loss(self, source: Corpus | Counts) -> Tensor:
        """The mean cross-entropy on a source, exactly, from its counts."""
        return self.objective(source)()

    def objective(self, source: Corpus | Counts, ranks: Ranks = ALONE) -> Callable[[], Tensor]:
        """`loss` with the counting done once. Ranks share the work, and each gets the whole result."""
        counts = Counts.of(source, self.context)
        if counts.vocab_size != self.vocab_size:
            raise InputError(f"the source has {counts.vocab_size} tokens, and the model {self.vocab_size}")
        if (cells := len(counts.contexts) * self.vocab_size) > MAX_DENSE_WEIGHTS:
            raise InputError(
                f"the full batch has {cells:,} logits, too large for the limit of {MAX_DENSE_WEIGHTS:,}; "
                "train in mini-batches, or use the sparse model"
            )
        own = ranks.share(len(counts.contexts))
        mine = (counts.rows >= own.start) & (counts.rows < own.stop)
        contexts = counts.contexts[own].to(self.weight.device)
        cells_seen = counts.outcomes[mine] * len(contexts) + counts.rows[mine] - own.start
        shares = (counts.weights[mine] / counts.weights.sum()).to(self.weight)
        indices, cells_seen = self.feature_map.indices(contexts), cells_seen.to(shares.device)

        def own_term() -> Tensor:
            return -(self._gather(indices).log_softmax(0).view(-1).gather(0, cells_seen) @ shares)

        return pooled(own_term, self, ranks)

    def log_probabilities(self, corpus: Corpus) -> np.ndarray:
        """The log probability of each event."""
        return np.asarray(self.score(*corpus.examples(self.context)).cpu())

    @torch.no_grad()
    def score(self, contexts: Tensor, outcomes: Tensor) -> Tensor:
        """The log probability of each outcome after its context, in float64."""
        indices = [index.to(self.weight.device) for index in self.feature_map.indices(contexts)]
        # The last block tells contexts apart, except in concat; each distinct one is normalised once.
        key = indices[-1] * self.vocab_size + indices[0] if self.features == "concat" else indices[-1]
        distinct, which = key.unique(return_inverse=True)
        examples = torch.empty_like(distinct).scatter_(0, which, torch.arange(len(which), device=key.device))
        normalisers = [
            self._gather([index[chunk] for index in indices]).double().logsumexp(0)
            for chunk in examples.split(max(1, LOGITS_AT_ONCE // self.vocab_size))
        ]
        outcomes = outcomes.to(key.device)
        first, *rest = (self.weight[outcomes, index] for index in indices)
        logits = sum(rest, first) if self.bias is None else sum(rest, first) + self.bias[outcomes]
        return logits.double() - torch.cat(normalisers)[which]
