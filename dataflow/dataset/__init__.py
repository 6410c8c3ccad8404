"""Well-known datasets, as dataflows."""

from .cifar import Cifar10, Cifar100
from .ilsvrc import ILSVRC12
from .mnist import FashionMnist, Mnist

__all__ = ["ILSVRC12", "Cifar10", "Cifar100", "FashionMnist", "Mnist"]
