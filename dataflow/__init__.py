"""Data pipelines whose output depends only on the seed and the position.

A dataflow is an iterable of datapoints. Build one from a source, such as `DataFromArrays`, and wrap
it in stages, such as `MapData` and `BatchData`. A pass is one trip through all of its datapoints.
Wherever a stage takes a dataflow, a list or any other object with `__len__` and `__getitem__` works
too.
"""

from . import dataset, imgaug
from .base import DataFlow
from .buffers import BucketByLength, CacheData, LocallyShuffleData
from .combine import ConcatData, FixedSizeData, JoinData, RandomChooseData, RepeatedData
from .debug import PrintData, TestDataSpeed
from .graphs import BatchGraphs
from .images import ImageFolder, ImageFromFile
from .imgaug.stage import AugmentImageComponent
from .live import LiveData
from .mixing import CutMix, Mixup
from .packing import PackSequences
from .padding import PaddedBatchData
from .preview import show_batch
from .records import DataFromArrayRecord, write_array_record
from .sources import DataFromArrays, DataFromGenerator, DataFromList, DataFromPasses, FakeData
from .splits import k_fold, random_split
from .stages import (
    BatchData,
    MapData,
    MapDataComponent,
    PrefetchData,
    RandomMapData,
    SelectComponent,
)
from .streams import DataFromStream
from .tables import ImageFromTable
from .text import DataFromJsonLines, DataFromParquet, DataFromText
from .tokens import TokenizeData

__all__ = [
    "AugmentImageComponent",
    "BatchData",
    "BatchGraphs",
    "BucketByLength",
    "CacheData",
    "ConcatData",
    "CutMix",
    "DataFlow",
    "DataFromArrayRecord",
    "DataFromArrays",
    "DataFromGenerator",
    "DataFromJsonLines",
    "DataFromList",
    "DataFromParquet",
    "DataFromPasses",
    "DataFromStream",
    "DataFromText",
    "FakeData",
    "FixedSizeData",
    "ImageFolder",
    "ImageFromFile",
    "ImageFromTable",
    "JoinData",
    "LiveData",
    "LocallyShuffleData",
    "MapData",
    "MapDataComponent",
    "Mixup",
    "PackSequences",
    "PaddedBatchData",
    "PrefetchData",
    "PrintData",
    "RandomChooseData",
    "RandomMapData",
    "RepeatedData",
    "SelectComponent",
    "TestDataSpeed",
    "TokenizeData",
    "dataset",
    "imgaug",
    "k_fold",
    "random_split",
    "show_batch",
    "write_array_record",
]
