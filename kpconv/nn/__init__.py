"""Layers and networks."""

from kpconv.nn._depthwise import KPConvD, KPConvX
from kpconv.nn._kpconv import KPConv
from kpconv.nn._loss import deformation_regularizer
from kpconv.nn._networks import KPCNN, KPFCNN

__all__ = ["KPCNN", "KPFCNN", "KPConv", "KPConvD", "KPConvX", "deformation_regularizer"]
