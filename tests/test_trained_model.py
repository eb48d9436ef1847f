"""A trained GRU encoder and decoder: g2p-en's, which `.ci/run` downloads."""

import io
import os
import re
import zipfile

import numpy as np
import pytest

import numbakit as nk

END_OF_WORD, START, STOP = 2, 2, 3


def test_pronunciations():
    if not (os.environ.get("NUMBAKIT_G2P_WHEEL") or os.environ.get("NUMBAKIT_REQUIRE_PEERS")):
        pytest.skip("NUMBAKIT_G2P_WHEEL does not name the wheel of g2p-en 2.1.0")
    with zipfile.ZipFile(os.environ["NUMBAKIT_G2P_WHEEL"]) as wheel:
        model = dict(np.load(io.BytesIO(wheel.read("g2p_en/checkpoint20.npz"))))
        source = wheel.read("g2p_en/g2p.py").decode()
    phonemes = re.findall(r"""["']([^"']+)["']""", source.partition("self.phonemes =")[2])
    names = {"weight_ih": "w_ih", "weight_hh": "w_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}
    encoder, decoder = (
        nk.GRU.from_state_dict({ours: model[f"{part}_{theirs}"] for ours, theirs in names.items()})
        for part in ("enc", "dec")
    )

    words = ["tensor", "activationist", "gather"]
    letters = np.full((14, len(words)), END_OF_WORD)
    for n, word in enumerate(words):
        letters[: len(word), n] = [ord(letter) - ord("a") + 3 for letter in word]
    _, state = encoder(nk.gather(model["enc_emb"], letters), lengths=[len(w) + 1 for w in words])
    stream, tokens = decoder.stream(len(words), state), [np.full(len(words), START)]
    for _ in range(20):
        y = stream.step(nk.gather(model["dec_emb"], tokens[-1]))
        tokens.append((nk.gemm(y, model["fc_w"], trans_b=True) + model["fc_b"]).argmax(axis=1))

    rows = np.transpose(tokens[1:]).tolist()
    assert [" ".join(phonemes[token] for token in row[: row.index(STOP)]) for row in rows] == [
        "T EH1 N S ER0",
        "AE2 K T IH0 V EY1 SH AH0 N IH0 S T",
        "G AE1 DH ER0",
    ]
