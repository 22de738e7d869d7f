"""Classifiers of texts, from lists and DataFrames."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shardwise
import torch
import transformers

WORDS = ["the", "film", "was", "so", "fine", "dull"]
NEW = ["so so so so so FINE", "the film was so so dull", "the film was so so fine"]


@pytest.fixture(autouse=True)
def encoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=11, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained("base")
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    Path("base/vocab.txt").write_text("\n".join(special + WORDS))


@pytest.mark.parametrize("form", ["frame", "lists"])
def test_texts_train_and_are_classified_as_in_transformers(form):
    random = np.random.default_rng(0)
    labels = [it % 2 for it in range(200)]
    texts = [" ".join([*random.choice(WORDS[:4], 5), WORDS[4 + it]]) for it in labels]
    frame = pd.DataFrame({"verdict": labels, "opinion": texts})
    data = frame if form == "frame" else (texts, labels)
    run = shardwise.train("base", data, lr=0.01, freeze="*.position_embeddings", threads=1)
    assert run.classes == [0, 1] and run.evaluate(data)["accuracy"] == 1

    Path("new.txt").write_text("\n".join(NEW))
    for given in [
        NEW,
        np.array(NEW),
        pd.Series(NEW),
        frame[:3].assign(opinion=NEW),
        Path("new.txt"),
    ]:
        assert run.predict(given).tolist() == [0, 1, 0]
    assert run.predict(NEW[1]).tolist() == [1]

    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(run.path)
    batch = transformers.AutoTokenizer.from_pretrained(run.path)(
        NEW, padding=True, return_tensors="pt"
    )
    expected = theirs(**batch).logits.softmax(1).detach().numpy()
    np.testing.assert_allclose(run.probabilities(NEW), expected, atol=1e-5)
