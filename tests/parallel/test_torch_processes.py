"""A PyTorch module in two processes, with two devices each."""

import numpy as np
import pytest

from tests.helpers import assert_close
from tests.model.torch_support import Wrapped, in_pytorch, state_of, torch
from tests.parallel import torch_job
from tests.parallel.test_processes import launch


@pytest.mark.slow
def test_they_train_as_one_and_refuse_weights_that_each_drew_by_itself():
    for status, output in zip(*launch(torch_job), strict=True):
        assert status == 0, output
        assert "different values for 0.weight" in output
    torch.manual_seed(0)
    expected = state_of(in_pytorch(Wrapped(torch_job.build()), torch_job.BATCHES)[0])
    for rank in range(2):
        assert_close(dict(np.load(f"weights-{rank}.npz")), expected)
