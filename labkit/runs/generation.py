"""`Run.generate`: a trained transformer goes on from a prompt, a token at a time."""

from typing import Any

import numpy as np

from labkit.config.limits import check_size
from labkit.config.transformers import BYTE_VALUES
from labkit.config.validated import Index, NonNegative, Validated
from labkit.device import Array
from labkit.errors import ConfigError
from labkit.nn.transformer.blueprint import Transformer
from labkit.runs.handle import RunHandle
from labkit.runs.prediction import final_weights, with_weights

_MOST_TOKENS = 100_000


class Sampling(Validated):
    tokens: Index
    temperature: NonNegative
    seed: Index


def generate(run: RunHandle, prompt: Any, sampling: Sampling) -> Any:
    info = run._record.info
    if not (info.transformer and info.data):
        raise ConfigError("generate is for a run that has trained a labkit.nn.gpt on data.")
    check_size("tokens", sampling.tokens, _MOST_TOKENS)
    transformer = Transformer.from_json(info.transformer)
    model = with_weights(transformer, final_weights(run), info.data)
    vocab = BYTE_VALUES if info.data["is_text"] else info.data["vocab"]
    tokens = _tokens_of(prompt, vocab, info.data["is_text"])

    rng = np.random.default_rng(sampling.seed)
    for _ in range(sampling.tokens):
        window = np.array([tokens[-transformer.architecture.seq_len :]])
        tokens.append(_choose(model.predict(window)[0, -1, :vocab], sampling.temperature, rng))
    return bytes(tokens).decode(errors="replace") if isinstance(prompt, str) else tokens


def _tokens_of(prompt: Any, vocab: int, is_text: bool) -> list[int]:
    if isinstance(prompt, str) and not is_text:
        raise ConfigError("generate: this run learnt from tokens, so give the prompt as a list of them.")
    tokens = np.array(list(prompt.encode()) if isinstance(prompt, str) else prompt)
    are_whole = tokens.ndim == 1 and tokens.size and tokens.dtype.kind in "iu"
    if not are_whole or tokens.min() < 0 or tokens.max() >= vocab:
        raise ConfigError(
            f"generate: the prompt should be some text, or a list of tokens from 0 to {vocab - 1}."
        )
    return [int(token) for token in tokens]


def _choose(scores: Array, temperature: float, rng: np.random.Generator) -> int:
    """The largest of the scores plus Gumbel noise is a draw from their softmax."""
    return int(np.argmax(scores + temperature * rng.gumbel(size=len(scores))))
