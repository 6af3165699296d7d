"""One layer of a transformer: x + attention(norm(x)), and then x + mlp(norm(x)).

Tensor parallelism cuts each half in the same way. The first matrix is cut by its outputs, so that a worker
has whole heads, or whole units of the MLP, and needs nobody else to use them. The second is cut by its
inputs, so that a worker's result is one term of a sum. Shoeybi et al., "Megatron-LM" (2019).

Cost per worker: one allreduce of the activations for each half, forward, and one backward.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from labkit.device import Array
from labkit.nn.model import Pass
from labkit.nn.transformer.costs import layer_costs
from labkit.nn.transformer.part import SPREAD, Setup, Tensor, TransformerBlock
from labkit.nn.weights import Weights


class TransformerLayer(TransformerBlock):
    def forward(self, weights: Weights, x: Array, run: Pass) -> tuple[Array, Any]:
        length = self._length(run)
        x, of_attention = self._half(weights, f"{self._name}.attention", self._attention, x, length)
        x, of_mlp = self._half(weights, f"{self._name}.mlp", self._mlp, x, length)
        return x, (of_attention, of_mlp)

    def backward(self, weights: Weights, saved: Any, dy: Array) -> Array:
        of_attention, of_mlp = saved
        dy = self._half_backward(weights, f"{self._name}.mlp", self._mlp_backward, of_mlp, dy)
        return self._half_backward(
            weights, f"{self._name}.attention", self._attention_backward, of_attention, dy
        )

    def _half(
        self, w: Weights, name: str, middle: Callable[..., Any], x: Array, length: int
    ) -> tuple[Array, Any]:
        normed, of_norm = self._norm(w, f"{name}.norm", x)
        inner, of_middle = middle(w, name, self._tensor.gather(normed), length)
        adds_bias = self._tensor.rank == 0  # it must count only once in the sum
        partial = self._ops.linear(w, f"{name}.out", inner, with_bias=adds_bias)
        return self._ops.add(x, self._tensor.combine(partial)), (of_norm, normed, of_middle, inner)

    def _half_backward(
        self, w: Weights, name: str, middle: Callable[..., Any], saved: Any, dy: Array
    ) -> Array:
        """The derivative of `gather` is `combine`, and that of `combine` is `gather`."""
        of_norm, normed, of_middle, inner = saved
        dinner = self._ops.linear_backward(w, f"{name}.out", inner, self._tensor.gather(dy))
        # Only a worker's own tokens were saved, so they are gathered again.
        partial = middle(w, name, self._tensor.gather(normed), of_middle, dinner)
        dx = self._norm_backward(w, f"{name}.norm", of_norm, self._tensor.combine(partial))
        return self._ops.add(dy, dx)  # the shortcut passes `dy` on as it is

    def _attention(self, w: Weights, name: str, x: Array, length: int) -> tuple[Array, Any]:
        ops, head_size = self._ops, self._model.head_size
        q, k, v = (ops.linear(w, f"{name}.{each}", x) for each in ("query", "key", "value"))
        if self._model.positions == "rotary":
            q, k = ops.rotate(q, length, head_size), ops.rotate(k, length, head_size)
        p = ops.attention_weights(q, k, length, head_size)  # length² values a head: the largest of all
        return ops.attend(p, v, head_size), (q, k, v, p if self._saves_attention else None, length)

    def _attention_backward(self, w: Weights, name: str, x: Array, saved: Any, dy: Array) -> Array:
        ops, head_size = self._ops, self._model.head_size
        q, k, v, p, length = saved
        if p is None:
            p = ops.attention_weights(q, k, length, head_size)
        dq, dk, dv = ops.attention_backward(q, k, v, p, dy, head_size)
        if self._model.positions == "rotary":
            dq, dk = (
                ops.rotate(dq, length, head_size, back=True),
                ops.rotate(dk, length, head_size, back=True),
            )
        outputs = {"query": dq, "key": dk, "value": dv}
        return reduce(
            ops.add, (ops.linear_backward(w, f"{name}.{each}", x, d) for each, d in outputs.items())
        )

    def _mlp(self, w: Weights, name: str, x: Array, length: int) -> tuple[Array, Any]:
        up = self._ops.linear(w, f"{name}.up", x)
        if not self._model.gated:
            return self._ops.gelu(up)
        gate = self._ops.linear(w, f"{name}.gate", x)
        return self._ops.gate(gate, up), (gate, up)

    def _mlp_backward(self, w: Weights, name: str, x: Array, saved: Any, dy: Array) -> Array:
        ops = self._ops
        if not self._model.gated:
            return ops.linear_backward(w, f"{name}.up", x, ops.gelu_backward(saved, dy))
        dgate, dup = ops.gate_backward(*saved, dy)
        return ops.add(
            ops.linear_backward(w, f"{name}.gate", x, dgate), ops.linear_backward(w, f"{name}.up", x, dup)
        )

    def __init__(self, setup: Setup, number: int):
        super().__init__(setup)
        model = self._model
        self._name = f"layer{number}"
        self._saves_attention = not (model.flash or setup.options.recomputes_attention)
        queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
        mlp = dict.fromkeys(["gate", "up"] if model.gated else ["up"], model.ffn)
        tensors = self._half_tensors(
            "attention", {"query": queries, "key": keys, "value": keys}, model.qkv_bias
        )
        tensors |= self._half_tensors("mlp", mlp, model.bias)
        self._add_layer(
            self._name, tensors, layer_costs(model, self._tensor, setup.options.recomputes_attention)
        )

    def _half_tensors(self, half: str, widths: dict[str, int], has_bias: bool) -> dict[str, Tensor]:
        model, name = self._model, f"{self._name}.{half}"
        tensors = self._norm_tensors(f"{name}.norm")
        for each, width in widths.items():
            tensors[f"{name}.{each}.weight"] = Tensor((width, model.hidden), split_axis=0, spread=SPREAD)
            if has_bias:
                tensors[f"{name}.{each}.bias"] = Tensor((width,), split_axis=0)
        # All halves add to one stream, so each starts smaller the more there are.
        inputs, spread = next(iter(widths.values())), SPREAD / math.sqrt(2 * model.layers)
        tensors[f"{name}.out.weight"] = Tensor((model.hidden, inputs), split_axis=1, spread=spread)
        if model.bias:
            tensors[f"{name}.out.bias"] = Tensor((model.hidden,))
        return tensors
