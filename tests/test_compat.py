import dataclasses
from pathlib import Path

import numpy as np
import pytest

from flowtrain import compat
from flowtrain.dataflow import SelectComponent
from tests.helpers import (
    Mlp,
    assert_identical,
    flow,
    linear,
    python,
    stats_rows,
    trained,
    validation,
    write_script,
)

SCRIPT = """
    from flowtrain.callbacks import ModelSaver
    from flowtrain.compat import *

    class Model(Mlp, ModelDesc):
        def _get_input_vars(self):
            return [InputVar(np.float32, [None, 4], "input"), InputVar(np.int32, [None], "label")]

    config = TrainConfig(
        dataset=PrefetchDataZMQ(flow(shuffle=True), 2),
        callbacks=Callbacks([ModelSaver(), validation()]),
        model=Model(),
        step_per_epoch=3,
        max_epoch=2,
    )
    config.nr_tower = 2
    SyncMultiGPUTrainer(config).train()
"""


@pytest.mark.slow
def test_a_script_in_the_old_spellings_trains_as_one_in_the_new():
    python(write_script(SCRIPT, "old.py"), JAX_NUM_CPU_DEVICES="4")
    trained(validation(), model=Mlp(), dataflow=flow(shuffle=True), steps_per_epoch=3, devices=2)
    assert_identical(stats_rows("train_log/old"), stats_rows())
    assert "on 2 cpu devices" in Path("train_log/old/log.log").read_text()


@pytest.mark.parametrize("data", [flow(), SelectComponent(flow(), ["x"])])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [([[None, 5]], r"'x' as float32\[-1, 5\]"), ([[None, 4], [None], [None], [None]], "declares")],
)
def test_input_vars_are_checked_in_order(data, shapes, message):
    class Model(Mlp, compat.ModelDesc):
        def _get_input_vars(self):
            return [compat.InputVar(np.float32, shape, "any") for shape in shapes]

    with pytest.raises(ValueError, match=message):
        trained(model=Model(), dataflow=data)


def test_the_old_names_are_also_attributes():
    config = compat.TrainConfig(model=linear(), dataset=flow())
    config.step_per_epoch = 7
    assert config.dataset is config.dataflow
    assert dataclasses.replace(config).steps_per_epoch == 7
    with pytest.raises(AttributeError):
        config.max_epochs = 3


@pytest.mark.parametrize(
    ("more", "message"),
    [({"dataflow": flow()}, "only one"), ({"optimizer": None}, "model's optimizer method")],
)
def test_what_cannot_carry_over_names_the_fix(more, message):
    with pytest.raises(TypeError, match=message):
        compat.TrainConfig(model=linear(), dataset=flow(), **more)
