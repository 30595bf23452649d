"""Layers and networks."""

from kpconv.nn.convolutions import KPConv, KPConvD, KPConvX
from kpconv.nn.losses import deformation_regularizer
from kpconv.nn.networks import KPCNN, KPFCNN

__all__ = ["KPCNN", "KPFCNN", "KPConv", "KPConvD", "KPConvX", "deformation_regularizer"]
