import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torchhw import InputError, lm
from torchhw.lm import decoders

pyctcdecode, transformers = map(pytest.importorskip, ("pyctcdecode", "transformers"))
TEXT = "the cat sat on the mat\nthe dog sat on the rug\na cat ran"
LABELS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdefghijklmnopqrstuvwxyz"]


def heard(text, seed=0):
    """Noisy logits of a text. "[ao]" is a sound between two letters, and a little nearer to the first."""
    random, frames = np.random.default_rng(seed), []
    for part in text.replace("[", "]").split("]"):
        for sound in [part] if f"[{part}]" in text else part:
            frames += [[LABELS.index(letter) for letter in sound.replace(" ", "|")], [0]]
    logits = random.normal(size=(len(frames), len(LABELS))).astype(np.float32)
    for row, labels in zip(logits, frames):
        row[labels] = 8 - 0.3 * np.arange(len(labels))
    return logits


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 1.2, "unk_score_offset": -2.0, "lm_score_boundary": False}]
)
def test_the_beams_are_those_of_kenlm_under_an_arpa_file(options):
    pytest.importorskip("kenlm")
    lm.fit(lm.Corpus.from_text(TEXT), "ngram", 2).save("m.arpa")
    words = sorted(set(TEXT.split()))
    theirs = pyctcdecode.build_ctcdecoder(LABELS, "m.arpa", words, **options)
    for model in ("m.arpa", lm.LanguageModel.load("m.arpa")):
        ours = decoders.ctc_decoder(LABELS, model, **options)
        for seed, text in enumerate(["the c[oa]t s[ia]t ", "a zebra r[ua]n", ""]):
            mine, expected = (x.decode_beams(heard(text or "a", seed)) for x in (ours, theirs))
            assert [beam[0] for beam in mine] == [beam[0] for beam in expected]
            assert [beam[-1] for beam in mine] == pytest.approx([beam[-1] for beam in expected], abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"classes": True, "recall": 5}])
def test_in_wav2vec2s_processor_with_its_alpha_and_beta(options, monkeypatch):
    monkeypatch.delattr(pyctcdecode.language_model, "kenlm", raising=False)  # it need not be installed
    labels = [label if len(label) > 1 else label.upper() for label in LABELS]
    Path("vocab.json").write_text(json.dumps({label: i for i, label in enumerate(labels)}))
    model = lm.fit(lm.Corpus.from_text(TEXT, lowercase=True), **options)
    processor = transformers.Wav2Vec2ProcessorWithLM(
        transformers.Wav2Vec2FeatureExtractor(),
        transformers.Wav2Vec2CTCTokenizer("vocab.json"),
        decoders.ctc_decoder(labels, model),
    )
    batch = np.stack([heard("the [mc]at sat"), heard("the dog [ms]at")])
    assert processor.batch_decode(batch, num_processes=2).text == ["THE CAT SAT", "THE DOG SAT"]
    off = processor.batch_decode(batch, alpha=0.0, beta=0.0, num_processes=2)
    assert off.text == ["THE MAT SAT", "THE DOG MAT"] and off.lm_score == pytest.approx(off.logit_score)
    fused = processor.decode(batch[0], alpha=0.7, beta=2.0)
    assert fused.lm_score - fused.logit_score == pytest.approx(
        0.7 * model.score("the cat sat") + 3 * 2, abs=1e-4
    )
    with pytest.raises(InputError, match="save the model"):
        processor.save_pretrained("folder")


def test_labels_that_cannot_spell_the_words_are_refused():
    with pytest.raises(InputError, match="fit the model with lowercase"):
        decoders.ctc_decoder(["", " ", *"ACDEGHMNORSTU"], lm.fit(lm.Corpus.from_text(TEXT)))
    with pytest.raises(InputError, match="a model of words"):
        decoders.ctc_decoder(LABELS, lm.fit(lm.Corpus.from_text(TEXT, "char")))


@cache
def network_and_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=16, n_layer=1, n_head=2, bos_token_id=29, eos_token_id=29, initializer_range=0.3
    )
    corpus = lm.Corpus.from_ids([[0, 1, 2, 3, 4, 5, 6, 7], [9, 8, 7, 6, 5, 4, 3, 2]] * 5, 30, 29)
    return transformers.GPT2LMHeadModel(config).eval(), lm.fit(corpus, recall=8)


def generate(prompts, weight, pad=29, **options):
    network, model = network_and_model()
    ids = torch.tensor([[pad] * (max(map(len, prompts)) - len(each)) + each for each in prompts])
    return network.generate(
        ids,
        attention_mask=(ids != pad).long(),
        logits_processor=[decoders.LogitsProcessor(model, weight, None if pad == 29 else pad)],
        max_new_tokens=3,
        pad_token_id=pad,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )


def test_generate_gets_the_mixture():
    network, model = network_and_model()
    p, q = network(torch.tensor([[0, 1]])).logits[0, -1].softmax(0), model.next_probabilities([0, 1])
    assert_close(generate([[0, 1]], 0.3).scores[0][0].exp(), 0.7 * p + 0.3 * torch.tensor(q).float())
    assert_close(generate([[0, 1]], 0).scores[0][0].exp(), p)
    assert generate([[0, 1]], 1).sequences.tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("pad", [29, 28])
def test_a_padded_batch_gives_what_each_prompt_gives_alone(beams, pad):
    prompts = [[9], [0, 1, 2, 3], [20, 8]]
    together = generate(prompts, 0.6, pad, num_beams=beams)
    for row, prompt in enumerate(prompts):
        alone = generate([prompt], 0.6, num_beams=beams)
        assert together.sequences[row, -3:].tolist() == alone.sequences[0, -3:].tolist()
        assert_close(together.scores[0][row * beams], alone.scores[0][0], atol=1e-4, rtol=0)


def test_a_forbidden_id_stays_forbidden():
    assert 2 not in generate([[0, 1]], 0.9, bad_words_ids=[[2]]).sequences


def test_a_model_of_other_ids_is_refused():
    with pytest.raises(InputError, match="from_ids"):
        decoders.LogitsProcessor(lm.fit(lm.Corpus.from_tokens([[1, 2]])))
    with pytest.raises(InputError, match="scores 32 ids, and the model 30"):
        decoders.LogitsProcessor(network_and_model()[1])(torch.tensor([[1]]), torch.zeros(1, 32))
