"""`flowtrain sweep`.

A worker (`worker.py`) claims trials through locks in the sweep's folder, and runs each in a process
(`trial.py`). All state is in that folder, so several workers can share a sweep, as the tasks of a
Slurm array do, and any of them may be killed. A worker never starts JAX's backend.
"""
