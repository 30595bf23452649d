"""Layers and networks."""

from kpconv.nn.backbone import Backbone
from kpconv.nn.convolutions import KPConv, KPConvD, KPConvX
from kpconv.nn.layers import Block
from kpconv.nn.losses import deformation_regularizer
from kpconv.nn.networks import KPCNN, KPFCNN
from kpconv.nn.registry import register_block, register_network

__all__ = [
    "KPCNN",
    "KPFCNN",
    "Backbone",
    "Block",
    "KPConv",
    "KPConvD",
    "KPConvX",
    "deformation_regularizer",
    "register_block",
    "register_network",
]
