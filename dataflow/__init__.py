"""Data pipelines whose output depends only on the seed and the position.

A dataflow is an iterable of datapoints. Build one from a source, such as `DataFromArrays`, and wrap
it in stages, such as `MapData` and `BatchData`. A pass is one trip through all of its datapoints.
Wherever a stage takes a dataflow, a list or any other object with `__len__` and `__getitem__` works
too.
"""

from . import dataset, imgaug
from .core.flow import DataFlow
from .sources import (
    DataFromArrays,
    DataFromGenerator,
    DataFromList,
    DataFromPasses,
    DataFromStream,
    FakeData,
    LiveData,
)
from .stages.basic import (
    BatchData,
    CacheData,
    LocallyShuffleData,
    MapData,
    MapDataComponent,
    PrefetchData,
    PrintData,
    RandomMapData,
    SelectComponent,
    TestDataSpeed,
)
from .stages.combine import ConcatData, FixedSizeData, JoinData, RandomChooseData, RepeatedData
from .stages.graphs import BatchGraphs
from .stages.padding import BucketByLength, PaddedBatchData
from .tables.image_table import ImageFromTable
from .tables.parquet import DataFromParquet
from .tables.records import DataFromArrayRecord, write_array_record
from .tables.splits import k_fold, random_split
from .text.chat import ChatPrompts, ChatTemplate
from .text.packing import PackSequences
from .text.sources import DataFromJsonLines, DataFromText
from .text.tokens import TokenizeData
from .vision.augment import AugmentImageComponent
from .vision.mixup import CutMix, Mixup
from .vision.preview import show_batch
from .vision.sources import ImageFolder, ImageFromFile

__all__ = [
    "AugmentImageComponent",
    "BatchData",
    "BatchGraphs",
    "BucketByLength",
    "CacheData",
    "ChatPrompts",
    "ChatTemplate",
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
