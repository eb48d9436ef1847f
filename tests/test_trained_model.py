"""A trained GRU encoder and decoder: g2p-en's, which `.ci/run` downloads."""

import io
import os
import re
import zipfile

import numba
import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer

END_OF_WORD, START, STOP = 2, 2, 3


WORDS = {
    "tensor": "T EH1 N S ER0",
    "activationist": "AE2 K T IH0 V EY1 SH AH0 N IH0 S T",
    "gather": "G AE1 DH ER0",
}


@pytest.fixture(scope="module")
def g2p():
    """Its arrays, its phonemes, its encoder and its decoder."""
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
    return model, phonemes, encoder, decoder


def test_pronunciations(g2p):
    (model, phonemes, encoder, decoder), words = g2p, list(WORDS)
    letters = np.full((14, len(words)), END_OF_WORD)
    for n, word in enumerate(words):
        letters[: len(word), n] = [ord(letter) - ord("a") + 3 for letter in word]
    _, state = encoder(nk.gather(model["enc_emb"], letters), lengths=[len(w) + 1 for w in words])
    stream, tokens = decoder.stream(len(words), state), [np.full(len(words), START)]
    for _ in range(20):
        y = stream.step(nk.gather(model["dec_emb"], tokens[-1]))
        tokens.append((nk.gemm(y, model["fc_w"], trans_b=True) + model["fc_b"]).argmax(axis=1))

    rows = np.transpose(tokens[1:]).tolist()
    found = [" ".join(phonemes[token] for token in row[: row.index(STOP)]) for row in rows]
    assert found == list(WORDS.values())


@numba.njit
def pronounce(encoder, decoder, letter_vectors, phoneme_vectors, letters):
    encoder.reset()
    encoder(nk.gather(letter_vectors, letters))
    decoder.state = (encoder.state[0],)
    tokens = [START]
    while tokens[-1] != STOP:
        tokens.append(decoder.step(phoneme_vectors[tokens[-1]]).argmax())
    return tokens[1:-1]


def test_the_whole_model_in_one_compiled_function(g2p):
    model, phonemes, encoder, gru = g2p

    def step(x, state, w):
        h, state = gru.step(x, state, w["gru"])
        return h @ w["head"].T + w["bias"], state

    weights = {"gru": gru.state_dict(), "head": model["fc_w"], "bias": model["fc_b"]}
    decoder = nk.Recurrent(step, weights, gru.input_size, gru.state_sizes)
    given = encoder.stream(), decoder.stream(), model["enc_emb"], model["dec_emb"]
    for word, expected in WORDS.items():
        letters = np.array([*(ord(letter) - ord("a") + 3 for letter in word), END_OF_WORD])
        assert " ".join(phonemes[token] for token in pronounce(*given, letters)) == expected


@pytest.mark.slow
def test_int8_is_as_accurate_as_the_peers(g2p, torch):
    peer("onnxruntime")
    from asv_bench import accuracy

    words = accuracy.unchanged_words(os.environ["NUMBAKIT_G2P_WHEEL"])
    assert words["numbakit float16"] >= words["numbakit int8"] >= max(words["PyTorch int8"], 0.98)
    errors = accuracy.silero_errors(os.environ["NUMBAKIT_SILERO_WHEEL"])
    assert errors["numbakit int8"] <= min(errors["PyTorch int8"], errors["onnxruntime int8"])
