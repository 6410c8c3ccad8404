"""One of two processes that train a PyTorch module. Its argument is the options, in JSON."""

import json
import sys

import numpy as np

from flowtrain import init_distributed
from tests.helpers import trained
from tests.model.torch_support import Wrapped, state_of, torch

BATCHES = [{"x": x} for x in np.random.default_rng(0).normal(size=(3, 8, 4)).astype(np.float32)]


def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.BatchNorm1d(4))


def main(rank, port):
    init_distributed(f"127.0.0.1:{port}", 2, rank)
    torch.manual_seed(rank)
    try:
        trained(model=Wrapped(build()), dataflow=BATCHES, devices=None, log_dir="apart").module()
    except ValueError as error:
        print(error)
    run = trained(model=Wrapped(build), dataflow=BATCHES, devices=None, max_epoch=1)
    np.savez(f"weights-{rank}", **state_of(run.module()))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
