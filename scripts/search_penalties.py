"""The search for the sparse model's constants. It starts from the present ones, and prints new ones.

    python scripts/search_penalties.py TRAIN VALID [--large FILE ...] [--words FILE ...] [--letters FILE ...]

They are `POWERS` in torchhw/lm/sparse/penalty.py and `CLOSED_FORMS` in shared.py. TRAIN and VALID are a large
text of words and its validation set: never give it a test set. Awkward texts are made from them too, as in
benchmarks/awkward_texts.py. A tenth of each further file is held out. A large one is used at every order from
2 to 6, both with its rare words and with <unk> in their place. Only the start of the others is used.

The search is stochastic gradient descent on the held-out losses. Each round trains a few pieces of each
model, which counts for little while it leads Kneser-Ney, and for more the further it falls behind.

The gradient comes from implicit differentiation. At the trained weights, the gradient of the penalised
training loss is zero. If a constant moves that gradient by d, the weights move by -H⁻¹d, where H is the
Hessian. So the held-out loss, whose gradient is b, moves by -(H⁻¹b)·d, and one linear solve serves them all.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from torchhw import lm
from torchhw.lm.calibration import Calibration
from torchhw.lm.features import BEFORE_LAST, blocks_of
from torchhw.lm.sources import help_topics
from torchhw.lm.sparse import shared as closed
from torchhw.lm.sparse.compiled import CompiledPiece
from torchhw.lm.sparse.counting import Text, count_tree
from torchhw.lm.sparse.penalty import POWERS, SMOOTHING, laws_inputs, penalties
from torchhw.lm.sparse.piece import Piece, by_level, on_other_text, piece_of
from torchhw.lm.sparse.shared import CLOSED_FORMS, ClosedForm, Pairs, Shared
from torchhw.lm.sparse.training import Problem, schedule_for
from torchhw.runtime.threads import in_order_on_threads

sys.path.insert(0, str(Path(__file__).with_name("benchmarks")))
from awkward_texts import awkward_texts, first_tokens
from kneser_ney import corpora, kneser_ney, lines_of

TERMS = [(role, name) for role, law in POWERS.items() for name in law]
FORM_TERMS = [
    (kind, name) for kind in CLOSED_FORMS for name in ClosedForm._fields[: 7 if kind == "all" else 3]
]
LARGE_TOKENS, EVENTS_A_ROUND, PIECE, MOST_STEPS, NUDGE = 2_000_000, 100_000, 8192, 60, 0.01


def gradient_at(piece: CompiledPiece, weights: np.ndarray) -> np.ndarray:
    piece.weights[:] = weights
    piece.train(np.zeros(1))
    return piece.gradient.copy()


def solve(trained: CompiledPiece, piece: Piece, curvature: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Some steps of preconditioned conjugate gradients towards H⁻¹ target. `curvature` is the penalty's."""
    weights = trained.weights.copy()
    gradient, totals = (
        gradient_at(trained, weights),
        np.bincount(piece.nodes, piece.counts).astype(np.float32),
    )
    diagonal = piece.counts * (1 - piece.counts / totals.take(piece.nodes).clip(min=1))
    added = curvature + 0.01 * (1 + diagonal)  # a little more, for the directions that are flat
    diagonal += added + 0.1
    solution, residual, direction = np.zeros_like(target), target.copy(), target / diagonal
    size = residual @ direction
    for _ in range(12):
        step = 0.1 / (float(np.abs(direction).max()) + 1e-20)
        product = (gradient_at(trained, weights + step * direction) - gradient) / step + added * direction
        if not (along := direction @ product) > 0:
            break
        solution += size / along * direction
        residual -= size / along * product
        earlier, size = size, residual @ (residual / diagonal)
        direction = residual / diagonal + size / earlier * direction
    return solution


class Trial:
    """One model of one text, with the loss on its held-out part."""

    def __init__(self, name: str, train: lm.Corpus, valid: lm.Corpus, shape: tuple, weight: float):
        """`shape` has the features, the context, and then any thresholds for pruning from order 3."""
        self.name, self.weight, self.calibration = f"{name}, {shape}", weight, Calibration(train)
        self.blocks, size = blocks_of(*shape[:2]), len(train.vocabulary)
        self.problem = problem = Problem(train.ids, size, self.blocks, (0, 0, *shape[2:]), self.calibration)
        self.skips = (
            closed.skips_of(problem.text, Pairs.of(problem.text), 1) if BEFORE_LAST in self.blocks else None
        )
        self.valid, self.kind = Text(valid.ids, size), closed.closed_form_name(self.blocks)
        self.shared_entries = closed.shared_entries(problem.shared.rows, valid.ids)
        # Kneser-Ney has no estimate for new words, and here it is never pruned.
        has_yardstick = shape[0] != "outer" and not shape[2:] and problem.statistics.counts[valid.ids].all()
        self.yardstick = -np.log(kneser_ney(train, valid, shape[1] + 1)) if has_yardstick else None
        steps = min(schedule_for(problem.statistics, self.blocks, None, None).steps, MOST_STEPS)
        self.lrs, self.gap = schedule_for(problem.statistics, self.blocks, None, steps).lrs, 0.0
        self.moments = np.zeros((len(TERMS), len(TERMS)))  # of the laws' inputs, for `whitening`

    def shared(self, form: ClosedForm) -> Shared:
        weights = closed.closed_form(form, self.problem.statistics, self.skips, self.calibration)
        return Shared.of(self.problem.shared.rows, weights)

    def gradient(self, chance: np.random.Generator) -> np.ndarray:
        """The held-out loss's, on some pieces: by the powers of λ and of κ, and one of the closed form's."""
        names = [name for kind, name in FORM_TERMS if kind == self.kind]
        form, name = CLOSED_FORMS[self.kind], names[chance.integers(len(names))]
        usual, nudged = self.shared(form), self.shared(form._replace(**{name: getattr(form, name) + NUDGE}))
        ranges = self.problem.text.ranges(PIECE)
        share = min(1, EVENTS_A_ROUND / len(self.problem.text.ids))
        chosen = [
            ranges[each] for each in chance.permutation(len(ranges))[: max(1, round(share * len(ranges)))]
        ]
        losses, by_power, by_form = zip(*(self.on_piece(tokens, usual, nudged) for tokens in chosen))
        events, by_forms = (
            np.concatenate([self.valid.events(tokens) for tokens in chosen]),
            np.zeros(len(FORM_TERMS)),
        )
        self.loss = sum(losses) / max(1, len(events))
        if self.yardstick is not None and len(events):
            self.gap += max(share, 0.2) * (self.loss - self.yardstick[events].mean() - self.gap)
        by_forms[FORM_TERMS.index((self.kind, name))] = len(names) * sum(by_form)
        return np.append(sum(by_power), by_forms) * len(ranges) / len(chosen) / len(self.valid.ids)

    def on_piece(self, tokens: slice, usual: Shared, nudged: Shared) -> tuple[float, np.ndarray, float]:
        """The summed held-out loss, its gradient by the powers, and its slope towards `nudged`."""
        statistics, roles = self.problem.statistics, self.problem.roles
        levels = count_tree(self.problem.text, tokens, self.blocks, self.problem.prune)
        discount, precision = strengths = penalties(
            levels, statistics, roles, self.calibration.penalty_factor
        )
        piece = piece_of(levels, usual.rows)
        other, trained = (
            on_other_text(piece, levels, usual.rows, self.valid),
            CompiledPiece(piece, usual, strengths),
        )
        trained.train(self.lrs)
        weights = trained.weights.copy()
        radius = np.sqrt(weights**2 + SMOOTHING**2)
        curvature = discount * SMOOTHING**2 / (radius * radius * radius) + precision
        solution = solve(trained, piece, curvature, gradient_at(CompiledPiece(other, usual), weights))

        by_power = np.zeros((2, len(TERMS)))
        by_logs = by_level(
            (-solution * weights * np.array([discount / radius, precision])).T, piece.entry_edges
        )
        for own_roles, law, by_log in zip(roles, laws_inputs(levels, statistics), by_logs):
            terms = [number for number, (role, _) in enumerate(TERMS) if role in own_roles]
            inputs = np.array(
                [np.broadcast_to(getattr(law, TERMS[x][1]), len(by_log)) for x in terms], np.float32
            )
            by_power[:, terms] += (inputs @ by_log).T
            self.moments[np.ix_(terms, terms)] += inputs[:, ::16] @ inputs[:, ::16].T

        def losses_under(shared: Shared) -> tuple[float, float]:
            """The held-out loss, and the slope of the training loss along the solution."""
            entries = self.shared_entries[:, self.valid.events(tokens)]
            loss = CompiledPiece(other, shared).loss_at(weights) - np.append(shared.weights, 0)[entries].sum()
            own, step = CompiledPiece(piece, shared), 0.1 / (float(np.abs(solution).max()) + 1e-20)
            return loss, (own.loss_at(weights + step * solution) - own.loss_at(weights - step * solution)) / (
                2 * step
            )

        (loss, slope), (nudged_loss, nudged_slope) = losses_under(usual), losses_under(nudged)
        return loss, by_power, (nudged_loss - loss - nudged_slope + slope) / NUDGE


def split(lines: list[str]) -> tuple[list[str], list[str]]:
    """Of 100 blocks of lines, every tenth is held out."""
    parts: tuple[list[str], list[str]] = [], []
    for number, line in enumerate(lines):
        parts[number * 100 // len(lines) % 10 == 9].append(line)
    return parts


def small_texts(train: list[str], valid: list[str], others: list[tuple[Path, str]]) -> Iterator[tuple]:
    """A name, training lines, held-out lines and a unit. The benchmark reads the start of TRAIN instead."""
    middle, some_valid = train[len(train) // 4 :], first_tokens(valid[::7], 12_000)
    for name, lines in awkward_texts(first_tokens(middle, 20_000), some_valid, seed=1).items():
        yield name, *lines, "word"
    yield "a long text, unevenly repeated", unevenly(first_tokens(middle, 100_000)), valid[::5], "word"
    yield "its letters", first_tokens(middle, 500_000, "char"), some_valid, "char"
    for number in range(20):
        tiny = first_tokens(middle[len(middle) * number // 20 :], (600, 1200, 2400, 4000)[number % 4])
        yield f"tiny text {number}", tiny, first_tokens(some_valid, 5000), "word"
    drawn = [" ".join(map(str, line)) for line in np.random.default_rng(0).zipf(1.3, (1500, 20)) % 3000]
    yield "independent words", drawn[:1000], drawn[1000:], "word"

    texts = {path.name + f" by {unit}": (lines_of(lm.Corpus.read(path, unit)), unit) for path, unit in others}
    texts["Python's help"] = list(dict.fromkeys(lines_of(help_topics("word")))), "word"
    for name, (lines, unit) in texts.items():
        lines = first_tokens(lines, 30_000 if unit == "word" else 70_000, unit)
        parts = split(lines)
        yield name, *parts, unit
        if unit == "word":
            for size in (1000, 2000, 4000):
                yield f"{name}, {size} words", first_tokens(lines[size // 20 :], size), parts[1], unit
        else:
            yield f"{name}, repeated", unevenly(parts[0][::3]), parts[1], unit
            yield f"{name}, tiny", first_tokens(parts[0][::5], 1500, unit), parts[1], unit


def unevenly(lines: list[str]) -> list[str]:
    return [line for number, line in enumerate(lines) for _ in range(1 + number % 5)]


def trials_of(
    train_path: Path, valid_path: Path, large: list[Path], others: list[tuple[Path, str]]
) -> list[Trial]:
    """The first text counts about as much as the other large ones together, and as all the small ones."""
    train = lm.Corpus.read(train_path).with_unknown()
    valid = replace(lm.Corpus.read(valid_path, vocabulary=train.vocabulary), new_tokens=())
    orders = [("all", 1), *((features, context) for features in ("all", "ngram") for context in range(2, 6))]
    orders += [("all", 4, 1), ("ngram", 3, 1)]
    wanted = [
        (train_path.name, train, valid, shape, (60 if shape == ("all", 4) else 12))
        for shape in [*orders, ("outer", 2)]
    ]
    for path in large:
        lines = split(first_tokens(lines_of(lm.Corpus.read(path)), LARGE_TOKENS))
        whole = lm.Corpus.from_text("\n".join(lines[0])).with_unknown()
        as_it_is = whole, lm.Corpus.from_text("\n".join(lines[1]), vocabulary=whole.vocabulary)
        for name, texts in ((path.name, corpora(*lines)), (f"{path.name} with its rare words", as_it_is)):
            wanted += [(name, *texts, shape, 4 / len(large)) for shape in orders]
    for number, (name, *lines, unit) in enumerate(small_texts(lines_of(train), lines_of(valid), others)):
        texts = corpora(*lines, unit)
        shapes = [("all", 1), ("all", 2), ("ngram", 2), ("all", 4), ("ngram", 4)]
        if len(texts[0]) < 250_000:
            shapes += [("all", (3, 7, 12)[number % 3]), ("ngram", (12, 3, 7)[number % 3])]
        wanted += [(name, *texts, shape, 0.95 if name.startswith("tiny") else 0.5) for shape in shapes]
    return list(in_order_on_threads(lambda arguments: Trial(*arguments), wanted))


def whitening(trials: list[Trial]) -> np.ndarray:
    """Directions in which the constants change the model independently, and by about equal amounts."""
    moments = sum(each.weight * each.moments / max(1, np.trace(each.moments)) for each in trials)
    values, vectors = np.linalg.eigh(moments * 20 / np.trace(moments))
    directions, count = np.diag(np.full(2 * len(TERMS) + len(FORM_TERMS), 0.4)), len(TERMS)
    directions[:count, :count] = directions[count : 2 * count, count : 2 * count] = vectors / np.sqrt(
        values + 0.004
    )
    return directions


def search(trials: list[Trial], rounds: int, lr: float) -> None:
    """Adam along the whitened directions. It changes `POWERS` and `CLOSED_FORMS` in place."""
    powers = np.array([POWERS[role][name] for role, name in TERMS]).T
    constants = np.append(powers, [getattr(CLOSED_FORMS[kind], name) for kind, name in FORM_TERMS])
    mean = square = 0.0
    for done in range(1, rounds + 1):

        def weighted(number: int, done: int = done) -> np.ndarray:
            trial = trials[number]
            gradient = trial.gradient(np.random.default_rng([done, number]))
            behind = np.logaddexp(0, trial.gap / 0.006) / 4
            return trial.weight * (behind + (0.03 if trial.weight < 1 else 1)) * gradient

        gradient = sum(in_order_on_threads(weighted, range(len(trials))))
        if done == 1:
            directions = whitening(trials)
        shown = [*trials[:9], *sorted(trials, key=lambda each: -each.gap)[:5]]
        print("; ".join(f"{x.name}: {np.expm1(x.gap):+.1%}" for x in shown), file=sys.stderr, flush=True)

        mean, square = (
            0.75 * mean + 0.25 * gradient @ directions,
            0.9 * square + 0.1 * (gradient @ directions) ** 2,
        )
        sizes = np.sqrt(square / (1 - 0.9**done))
        step = mean / (1 - 0.75**done) / (sizes + 0.1 * sizes.mean())
        constants -= lr * min(1, 2.1 - 2 * done / rounds) * directions @ step
        for (role, name), pair in zip(TERMS, constants[: powers.size].reshape(2, -1).T.tolist()):
            POWERS[role][name] = tuple(pair)
        for (kind, name), value in zip(FORM_TERMS, constants[powers.size :].tolist()):
            CLOSED_FORMS[kind] = CLOSED_FORMS[kind]._replace(
                **{name: max(value, 0.05) if name == "prior" else value}
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    for option in ("--large", "--words", "--letters"):
        parser.add_argument(option, type=Path, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--lr", type=float, default=0.025)
    given = parser.parse_args()
    others = [(path, "word") for path in given.words] + [(path, "char") for path in given.letters]
    with threadpool_limits(1, "blas"):
        search(trials_of(given.train, given.valid, given.large, others), given.rounds, given.lr)
    for role, law in POWERS.items():
        pairs = (f'        "{name}": ({first:.2f}, {second:.2f}),\n' for name, (first, second) in law.items())
        print(f'    "{role}": {{\n{"".join(pairs)}    }},')
    for kind, form in CLOSED_FORMS.items():
        print(f'    "{kind}": ClosedForm{tuple(round(x, 2) for x in form[: 7 if kind == "all" else 3])},')


if __name__ == "__main__":
    main()
