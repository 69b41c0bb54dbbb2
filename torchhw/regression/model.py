"""The regression model as an `nn.Module`, and descent on it through autograd."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchhw.errors import InputError
from torchhw.optim import RuleOptimizer
from torchhw.regression.descent.compiled_epochs import Batching, shuffle
from torchhw.regression.descent.gradient import Problem
from torchhw.regression.losses import POWERS, check_loss
from torchhw.runtime.ranks import Ranks


class RegressionModel(nn.Linear):
    """Predicts `φ(x)ᵀw`, or its exponential. `bias` is the intercept."""

    def __init__(
        self,
        inputs: int,
        loss: str = "squared",
        link: str = "identity",
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_loss(loss, link)
        super().__init__(inputs, 1, bias, device, dtype)
        self.power, self.link = POWERS[loss], link

    def forward(self, input: Tensor) -> Tensor:
        """One prediction for each row: shape (rows,)."""
        linear = super().forward(input).squeeze(-1)
        return linear.exp() if self.link == "exp" else linear

    def loss(self, X: Tensor, y: Tensor) -> Tensor:
        """The mean loss. y may be a vector or a column."""
        predictions = self(X)
        if y.numel() != predictions.numel():
            raise InputError(f"y must have one value for each of {predictions.numel()} rows; got {y.numel()}")
        return ((predictions - y.reshape(predictions.shape)) ** self.power).mean()  # type: ignore[no-any-return]

    @property
    def weights(self) -> Tensor:
        """A copy of w, with the intercept first."""
        return torch.cat([parameter.detach().flatten() for parameter in reversed(list(self.parameters()))])

    @torch.no_grad()
    def load_weights(self, weights: Any) -> "RegressionModel":
        """Take w, with the intercept first, as `bgd` and `least_squares` return it."""
        parameters = list(self.parameters())[::-1]
        for parameter, part in zip(
            parameters, torch.as_tensor(weights).split([p.numel() for p in parameters])
        ):
            parameter.copy_(part)
        return self


class AutogradEpochs:
    """`CompiledEpochs` on any device, with the same shuffles. Ranks each take a part of every batch."""

    def __init__(
        self,
        problem: Problem,
        start: np.ndarray,
        batching: Batching,
        optimizer: type[RuleOptimizer],
        settings: Mapping[str, Any],
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self.batching, self.ranks = batching, ranks
        self.inputs, self.targets = (torch.tensor(array, device=device) for array in problem[:2])
        loss, link = "quartic" if problem.quartic else "squared", "exp" if problem.exp else "identity"
        shape = (self.inputs.shape[1], loss, link, bool(problem.intercept))
        # skip_init leaves torch's global generator alone.
        self.model = nn.utils.skip_init(RegressionModel, *shape, device=device, dtype=torch.float64)
        self.model.load_weights(start)
        self.optimizer = optimizer(self.model.parameters(), **settings)
        self.order = np.arange(batching.rows, dtype=np.uint32)

    @property
    def weights(self) -> np.ndarray:
        return np.asarray(self.model.weights.cpu())

    @torch.enable_grad()  # type: ignore[untyped-decorator, unused-ignore]
    def advance(self, lrs: np.ndarray) -> np.ndarray:
        losses, batching = [], self.batching
        for lr in lrs.tolist():
            self.optimizer.param_groups[0]["lr"] = lr
            with torch.no_grad():
                losses.append(self._own_loss(torch.arange(batching.rows, device=self.inputs.device)))
            if batching.size < batching.rows:
                shuffle(self.order, batching.generator)
            order = torch.from_numpy(self.order.astype(np.int64)).to(self.inputs.device)
            for rows in order.split(batching.size)[: batching.steps]:
                self.optimizer.zero_grad()
                self._own_loss(rows).backward()
                self.ranks.add_up(*(parameter.grad for parameter in self.model.parameters()))
                self.optimizer.step()
        totals = torch.stack(losses)
        self.ranks.add_up(totals)
        return totals.cpu().numpy()

    def _own_loss(self, rows: Tensor) -> Any:
        """This rank's term of the mean loss on `rows`."""
        own = rows[self.ranks.share(len(rows))]
        if not len(own):
            return self.model(self.inputs[own]).sum()
        return self.model.loss(self.inputs[own], self.targets[own]) * (len(own) / len(rows))
