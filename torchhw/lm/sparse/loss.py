"""The sparse model's loss on its training text, by whichever means suits the weights' device."""

import torch
from torch import Tensor

from torchhw.lm.sparse.gradient import CountedTrie
from torchhw.lm.sparse.loss_kernels import KernelLoss
from torchhw.lm.sparse.loss_tensors import TensorLoss
from torchhw.runtime.ranks import Ranks


class Objective:
    """Maps weights to this rank's own term of the mean cross-entropy, which supports `backward()`.

    Ranks divide the contexts by last token. The first call prepares for its device and dtype, as does any
    call after the model has moved.
    """

    def __init__(self, text: CountedTrie, ranks: Ranks, backend: str) -> None:
        self.text, self.ranks, self.backend = text, ranks, backend
        self._prepared: dict[tuple[torch.device, torch.dtype], KernelLoss | TensorLoss] = {}

    def __call__(self, weights: Tensor) -> Tensor:
        key = (weights.device, weights.dtype)
        if key not in self._prepared:
            kind = KernelLoss if weights.is_cpu and self.backend == "auto" else TensorLoss
            self._prepared = {key: kind(self.text, self.ranks, weights)}
        return self._prepared[key](weights)
