"""Seconds a step in flowtrain and in a bare loop: workload_case.py small|full NAME."""

import sys

import jax
import networks
from contest import race
from step_common import report
from workloads import workloads

if __name__ == "__main__":
    work = workloads(sys.argv[1], jax.device_count())[sys.argv[2]]
    net = getattr(networks, work.network)(**work.options)
    options = {"precision": work.precision, "steps_per_call": work.steps_per_call}
    report(race(net, work.batches(), blocks=5, devices=jax.devices()[: work.devices], **options))
