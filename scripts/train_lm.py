"""A plain training script to copy: python scripts/train_lm.py TEXT"""

import sys

import torch
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter

from torchhw.lm import Corpus, LanguageModel, LinearLM, optimum
from torchhw.optim import Adam, ExponentialDecay

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
corpus = Corpus.read(sys.argv[1], unit="char")
contexts, outcomes = (tensor.to(device) for tensor in corpus.examples())
best = optimum(corpus, "outer").loss

model = LinearLM(len(corpus.vocabulary), "outer").to(device)
optimizer = Adam(model.parameters(), lr=0.2)
schedule = ExponentialDecay(optimizer, rate=0.25)

with SummaryWriter() as writer:
    for epoch in range(1, 11):
        for batch in torch.randperm(len(outcomes)).split(1024):
            optimizer.zero_grad()
            F.cross_entropy(model(contexts[batch]), outcomes[batch]).backward()
            optimizer.step()
        schedule.step()
        loss = model.loss(corpus).item()
        writer.add_scalars("loss", {"model": loss, "optimum": best}, epoch)
        print(f"epoch {epoch}: loss {loss:.4f}, optimum {best:.4f}")

print(*LanguageModel(model, corpus.vocabulary).sample(5, seed=0), sep="\n")
