"""`gpt`: a transformer as the user describes it, and its list of blocks."""

from typing import Any

from labkit.config.transformers import BYTE_VALUES, Architecture
from labkit.device import Shape
from labkit.nn.block import Block
from labkit.nn.block_model import BlockBlueprint, BlockOptions
from labkit.nn.transformer import arithmetic, sizes, vocabulary
from labkit.nn.transformer.costs import flops_done
from labkit.nn.transformer.ends import Embedding, Head
from labkit.nn.transformer.layer import TransformerLayer
from labkit.nn.transformer.part import Setup


class Transformer(BlockBlueprint):
    """Unless it `has_values`, its arrays are phantoms. Then one worker's speed on its own may be given."""

    def __init__(
        self, architecture: Architecture, has_values: bool = True, samples_per_second: float | None = None
    ):
        self.architecture = architecture
        self._has_values = has_values
        self._samples_per_second = samples_per_second

    def __repr__(self) -> str:
        return f"labkit.nn.gpt({self.arguments()})"

    def arguments(self) -> str:
        """As few as make it again."""
        given = dict(self.architecture)
        for name in reversed(list(given)):
            fewer = {other: value for other, value in given.items() if other != name}
            if name not in _ALWAYS_SHOWN and _makes(fewer, self.architecture):
                given = fewer
        return ", ".join(f"{name}={value!r}" for name, value in given.items())

    def to_json(self) -> dict[str, Any]:
        return {
            "architecture": dict(self.architecture),
            "flops_a_token": flops_a_token(self.architecture),
            "samples_per_second": self._samples_per_second,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Transformer":
        return cls(Architecture(**saved["architecture"]), samples_per_second=saved["samples_per_second"])

    def with_vocab(self, vocab: int) -> "Transformer":
        architecture = self.architecture.model_copy(update={"vocab": vocab})
        return Transformer(architecture, self._has_values, self._samples_per_second)

    def sizes_only(self, shape: Shape, classes: int) -> "Transformer":
        return Transformer(self.architecture, False, self._samples_per_second)

    def blocks(self, shape: Shape, classes: int, options: BlockOptions) -> list[Block]:
        model = self.architecture if self.architecture.vocab else self.with_vocab(BYTE_VALUES).architecture
        seconds_a_flop = None
        if self._samples_per_second:
            seconds_a_flop = 1 / (self._samples_per_second * flops_done(model))
        modules = (arithmetic, vocabulary) if self._has_values else (sizes, sizes)
        setup = Setup(model, options, *modules, seconds_a_flop)
        layers = [TransformerLayer(setup, number) for number in range(1, model.layers + 1)]
        return [Embedding(setup), *layers, Head(setup)]


_ALWAYS_SHOWN = ("layers", "hidden", "heads", "seq_len")


def _makes(arguments: dict[str, Any], architecture: Architecture) -> bool:
    try:
        return dict(Architecture(**arguments)) == dict(architecture)
    except ValueError:
        return False


def gpt(*, layers: int = 4, hidden: int = 64, heads: int = 4, seq_len: int = 32, **more: Any) -> Transformer:
    """Make a transformer that predicts the next token, in GPT-2's style or with `gated=True` in Llama's.

    docs/transformers.md#the-model explains these arguments, and lists the others.

    >>> gpt2 = gpt(layers=12, hidden=768, heads=12, seq_len=1024, vocab=50257)
    >>> sum(layer.size for layer in gpt2.describe((), 0))
    124439808
    """
    return Transformer(Architecture(layers=layers, hidden=hidden, heads=heads, seq_len=seq_len, **more))


def flops_a_token(model: Architecture) -> float:
    """Forward and backward, with nothing recomputed. Chowdhery et al., "PaLM" (2022), appendix B."""
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    in_a_layer = model.hidden * (2 * queries + 2 * keys + (3 if model.gated else 2) * model.ffn)
    matrices = model.layers * in_a_layer + model.hidden * (model.vocab or BYTE_VALUES)
    return 6 * matrices + 12 * model.layers * queries * model.seq_len
