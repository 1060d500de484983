"""Mixed-precision training: fused optimizers with float32 masters, loss scaling, clipping and skipping of bad steps."""

from shardwise_precision._fused import FusedOptimizer
from shardwise_precision._graph import KernelCall, UpdateCall, UpdateGraph
from shardwise_precision._guard import StepGuard, Verdict
from shardwise_precision._muon import Muon
from shardwise_precision._optimizers import FusedAdagrad, FusedAdam, FusedLamb, FusedLion, FusedSGD, adam_row
from shardwise_precision._scaler import LossScaler, NonFiniteGradients

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedLamb",
    "FusedLion",
    "FusedOptimizer",
    "FusedSGD",
    "KernelCall",
    "LossScaler",
    "Muon",
    "NonFiniteGradients",
    "StepGuard",
    "UpdateCall",
    "UpdateGraph",
    "Verdict",
    "adam_row",
]
