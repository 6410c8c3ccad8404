"""Solve CartPole-v1 with a deep Q-network, which learns from a replay buffer of its own games.

    python examples/dqn.py

Expect a mean return of 500, the most there is, after 17,000 steps and under two minutes on two CPU
cores. The game counts as solved at 475. Seeds 1 and 2 give 500 and 496.
"""

import argparse
from typing import Any

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax

from flowtrain import ModelDesc, SyncMultiDeviceTrainer, TrainConfig
from flowtrain.callbacks import Callback, ModelSaver, StopTraining
from flowtrain.dataflow import LiveData

GAME, SOLVED = "CartPole-v1", 475
BATCH_SIZE, CAPACITY, DISCOUNT = 128, 100_000, 0.99
WARM_UP_FRAMES, EXPLORING_FRAMES, FRAMES_PER_STEP = 1_000, 10_000, 2


class Model(ModelDesc):
    def build(self, rngs: Any) -> nn.Module:
        return nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(128), nn.relu, nn.Dense(2)])

    def init_extra(self, params: Any, batch: Any) -> dict[str, Any]:
        return {"target": params}

    def forward(self, net: Any, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        """Double DQN: the live network chooses the next action, and the target network rates it."""
        rows = jnp.arange(len(batch["state"]))
        rated = ctx.call(ctx.extra["target"], lambda target: target(batch["next_state"]))
        return {
            "value": net(batch["state"])[rows, batch["action"]],
            "next_value": rated[rows, net(batch["next_state"]).argmax(-1)],
        }

    def loss(self, outputs: Any, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        wanted = batch["reward"] + DISCOUNT * jnp.where(batch["ended"], 0, outputs["next_value"])
        return {"loss": optax.l2_loss(outputs["value"], wanted), "value": outputs["value"]}

    def optimizer(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(10), optax.adam(1e-3))

    def update_extra(self, extra: Any, step: Any) -> dict[str, Any]:
        return {"target": optax.incremental_update(step.params, extra["target"], 0.01)}


def best_actions(net: Any, batch: Any, ctx: Any) -> jax.Array:
    return net(batch["state"]).argmax(-1)


def transitions(count: int) -> dict[str, np.ndarray]:
    return {
        "state": np.zeros((count, 4), np.float32),
        "action": np.zeros(count, np.int32),
        "reward": np.zeros(count, np.float32),
        "next_state": np.zeros((count, 4), np.float32),
        "ended": np.zeros(count, bool),
    }


class Player(Callback):
    """Plays between steps, and keeps what it sees in the replay buffer.

    It plays whole episodes, so a checkpoint needs only the buffer, and nothing of the game.
    """

    provides = ("frames",)

    def __init__(self, seed: int) -> None:
        self.seed, self.buffer, self.frames = seed, transitions(CAPACITY), 0

    def sample(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        rows = rng.integers(min(self.frames, CAPACITY), size=BATCH_SIZE)
        return {name: column[rows] for name, column in self.buffer.items()}

    def before_train(self) -> None:
        self.game = gymnasium.make(GAME)

    def before_epoch(self) -> None:
        self.catch_up()

    def trigger_step(self, metrics: Any) -> None:
        self.catch_up()

    def trigger(self) -> None:
        self.trainer.monitors.put_scalar("frames", self.frames)

    def catch_up(self) -> None:
        while self.frames < WARM_UP_FRAMES + FRAMES_PER_STEP * self.global_step:
            self.play_episode(np.random.default_rng([self.seed, self.frames]))

    def play_episode(self, rng: np.random.Generator) -> None:
        state, _ = self.game.reset(seed=int(rng.integers(2**31)))
        ended = timed_out = False
        while not (ended or timed_out):
            if rng.random() < max(0.05, 1 - self.frames / EXPLORING_FRAMES):
                action = rng.integers(2)
            else:
                (action,) = self.trainer.predict({"state": state[None]}, fn=best_actions)
            next_state, reward, ended, timed_out, _ = self.game.step(int(action))
            seen = state, action, reward, next_state, ended
            for column, value in zip(self.buffer.values(), seen, strict=True):
                column[self.frames % CAPACITY] = value
            state, self.frames = next_state, self.frames + 1

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer, "frames": self.frames}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer = {name: np.array(state["buffer"][name]) for name in self.buffer}
        self.frames = state["frames"]


def mean_return(trainer: Any, first_seed: int, episodes: int = 100) -> float:
    """Plays the episodes side by side, with no random moves."""
    games = gymnasium.make_vec(GAME, episodes, vectorization_mode="sync")
    states, _ = games.reset(seed=first_seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        actions = trainer.predict({"state": states}, fn=best_actions)
        states, rewards, ended, timed_out, _ = games.step(actions)
        returns += rewards * playing
        playing &= ~(ended | timed_out)
    return float(returns.mean())


class StopWhenSolved(Callback):
    """It asks for a margin, so that the score also holds on episodes that it has not seen."""

    phase, provides = "evaluate", ("mean_return",)

    def trigger(self) -> None:
        score = mean_return(self.trainer, first_seed=0)
        self.trainer.monitors.put_scalar("mean_return", score)
        if score >= SOLVED + 20:
            raise StopTraining(f"the mean return is {score:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=50, help="the most, of 1,000 steps each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir", default="train_log/dqn")
    args = parser.parse_args()

    player = Player(args.seed)
    config = TrainConfig(
        model=Model(),
        dataflow=LiveData(player.sample, example=transitions(BATCH_SIZE)),
        callbacks=[player, StopWhenSolved(), ModelSaver()],
        steps_per_epoch=1000,
        max_epoch=args.epochs,
        seed=args.seed,
        log_dir=args.log_dir,
    )
    trainer = SyncMultiDeviceTrainer(config)
    trainer.train()
    print(f"Mean return over 100 new episodes: {mean_return(trainer, first_seed=1000):.1f}")


if __name__ == "__main__":
    main()
