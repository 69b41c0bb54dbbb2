"""Finding out which of a rule's states may be stored in fewer bits, by running it on made-up tensors."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchhw.optim.compiler.calling import RuleCall
from torchhw.optim.compiler.stand_ins import sample_values
from torchhw.optim.compiler.trials import trial_settings

Group = Mapping[str, Any]
_SETTLING_STEPS = 20


class RoundingTrials:
    """Questions about a rule's states, each of which is named by its place among them.

    Args:
        starts: Gives the first states, from the settings and x.
        like: A tensor of the shape to try.
        branches: Those of the rule's recording.
    """

    def __init__(
        self,
        call: RuleCall,
        starts: Callable[[Group, Tensor], list[Any]],
        like: Tensor,
        settings: Group,
        branches: Mapping[str, bool],
    ) -> None:
        self._call, self._starts, self._like = call, starts, like
        own, large = (dict(trial_settings(settings, branches, x)) for x in (False, True))
        self._settings = own | {"lr": 0.5}  # a warm-up may begin at 0
        self._without_decay = large | ({"weight_decay": 0.0} if "weight_decay" in large else {})
        self._x, self._direction = sample_values(like, 0), sample_values(like, 1)
        self._usual_step, self._states = self._run(starts(self._settings, self._x), 1, _SETTLING_STEPS)

    def holds_weights(self, place: int) -> bool:
        """Whether the state depends on x when the gradients do not. Rounding it would lose steps."""
        return any(
            not torch.allclose(first[place], second[place], 0, 0, equal_nan=True)
            for first, second in zip(*self._histories)
        )

    def is_too_sensitive(self, place: int) -> bool:
        """Whether a rounding error in the state can make a step NaN or huge.

        That happens near a zero of a difference, such as `s - m**2`, that is a divisor or is under a root.
        A run may take thousands of steps to get there. So each element of the state is multiplied by another
        factor, small or large, and the trial asks what an error of 2% then does to the next steps.
        """
        factors = torch.logspace(-1.5, 1.5, self._x.numel(), device="cpu").reshape_as(self._x).to(self._x)
        leeway = 3 * self._usual_step.abs().max().item()
        pairs = zip(self._next_steps(place, factors * 1.02), self._next_steps(place, factors))
        return bool(np.isfinite(leeway)) and not all(torch.allclose(*each, 0.25, leeway) for each in pairs)

    def is_divisor(self, place: int) -> bool:
        """Whether steps grow where the state is set to zero. It must then never be rounded down to that."""
        is_kept = self._direction < 0  # a rule with a norm would not notice if every element changed alike
        zeroed, usual = (torch.stack(self._next_steps(place, x)) * ~is_kept for x in (is_kept, 1))
        return not zeroed.norm() <= 1.01 * usual.norm()

    def _next_steps(self, place: int, factors: Tensor | float) -> list[Tensor]:
        """The next two steps after a state is scaled. The change may reach x through another state."""
        states = [*self._states[:place], self._states[place] * factors, *self._states[place + 1 :]]
        return [self._run(states, _SETTLING_STEPS + 1, count)[0] for count in (1, 2)]

    def _run(self, states: list[Any], first: int, count: int) -> tuple[Tensor, list[Any]]:
        """The last of some steps, which all start from the same x, and the states after it."""
        for k in range(first, first + count):
            x, *states = self._call(
                [self._x, self._direction * (1.5 + np.sin(k)), *states, k], self._settings
            )
        return x - self._x, states

    @cached_property
    def _histories(self) -> list[list[list[Any]]]:
        """For two different x, the states after each of some steps on the same gradients."""
        histories, settings = [], self._without_decay  # decay only mixes a little of x into the gradient
        for x in (sample_values(self._like, 10), sample_values(self._like, 20)):
            history = [self._starts(settings, x)]
            for k in (1, 2, 3, 600, 601):  # some rules copy the weights only every few steps
                history.append(self._call([x, sample_values(self._like, k), *history[-1], k], settings)[1:])
            histories.append(history)
        return histories
