"""Well-known datasets, as dataflows of single examples.

MNIST, Fashion-MNIST and CIFAR are loaded into memory. Their files are looked for in this order:

- The folder given as `dir`.
- The dataset's subfolder of the cache. The cache is `$FLOWTRAIN_CACHE` if that is set, or else
  `flowtrain` in `$XDG_CACHE_HOME`, which defaults to `~/.cache`.
- The dataset's subfolder of `/usr/share/datasets`, or of `datasets` in each of `$XDG_DATA_DIRS`.

Missing files are downloaded to `dir`, or to the cache, and their SHA-256 is checked. Set
`$FLOWTRAIN_MIRROR` to download from another base URL. ImageNet is never downloaded.
"""

from .cifar import Cifar10, Cifar100
from .ilsvrc import ILSVRC12
from .mnist import FashionMnist, Mnist

__all__ = ["ILSVRC12", "Cifar10", "Cifar100", "FashionMnist", "Mnist"]
