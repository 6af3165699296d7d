"""The user's PyTorch work, ready to be sent to the ranks."""

import pickle
from dataclasses import dataclass

import torch
from numpy.typing import DTypeLike

from labkit.device import Allocator, Shape
from labkit.nn.model import Blueprint, LayerInfo, Model
from labkit.nn.own_optimizer import OwnOptimizer
from labkit.pytorch.model import TorchModel
from labkit.pytorch.optimizers import TorchOptimizer
from labkit.pytorch.parameters import trained_parameters
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.work import Work


@dataclass
class TorchBlueprint(Blueprint):
    work: bytes  # from `Work.frozen`
    recipe: Recipe
    layers: list[LayerInfo]
    dtype: str  # of the flat arrays
    slots: int  # as in `OwnOptimizer`
    seed: int

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        return self.layers

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        return TorchModel(self._thaw(), self.recipe, self.layers, empty, self.dtype, self._optimizer_for)

    def build_optimizer(self) -> OwnOptimizer | None:
        work = self._thaw()
        return self._optimizer_for(work, trained_parameters(work, self.layers))

    def _thaw(self) -> Work:
        """Each rank has a blueprint of its own and builds once, so the bytes need not stay in memory."""
        content, self.work = self.work, b""
        work: Work = pickle.loads(content)
        work.start_training()
        return work

    def _optimizer_for(self, work: Work, trained: dict[str, torch.nn.Parameter]) -> OwnOptimizer | None:
        if work.optimizer is None:
            return None
        return TorchOptimizer(work, trained, self.recipe, self.slots, self.seed)
