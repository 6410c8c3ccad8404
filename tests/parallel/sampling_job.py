"""One process of a job whose callback samples.

python -m tests.parallel.sampling_job '{"rank": 0, "port": 1234}'
"""

import json
import sys
from pathlib import Path

import jax

from flowtrain import init_distributed
from tests.helpers import arrays, hooks, trained


def draws(**options):
    def noise(params, batch, ctx):
        return jax.random.bits(ctx.rng(), batch["x"].shape)

    def trigger(self):
        found.extend(self.trainer.predict(arrays(4), noise).tolist() for _ in range(2))

    found = []
    trained(hooks(trigger=trigger), **options)
    return found


def main(rank, port):
    init_distributed(f"127.0.0.1:{port}", 2, rank)
    Path(f"rank-{rank}.json").write_text(json.dumps(draws(devices=None)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
