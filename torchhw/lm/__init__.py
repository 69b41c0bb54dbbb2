"""Linear language models: dense ones beside their closed-form optimum, and a sparse one for real text."""

from torchhw.lm.counts import Counts
from torchhw.lm.dense.closed_form import Optimum, optimum, theta_star
from torchhw.lm.dense.comparison import compare
from torchhw.lm.dense.comparison_result import Compared, Comparison
from torchhw.lm.dense.model import LinearLM
from torchhw.lm.dense.train import train
from torchhw.lm.fitting import fit
from torchhw.lm.language_model import Evaluation, LanguageModel
from torchhw.lm.sparse.model import SparseLM
from torchhw.lm.text import Corpus
from torchhw.lm.vocabulary import Vocabulary

__all__ = [
    "Compared",
    "Comparison",
    "Corpus",
    "Counts",
    "Evaluation",
    "LanguageModel",
    "LinearLM",
    "Optimum",
    "SparseLM",
    "Vocabulary",
    "compare",
    "fit",
    "optimum",
    "theta_star",
    "train",
]
