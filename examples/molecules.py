"""Train a message-passing network to predict how well a molecule dissolves in water.

    python examples/molecules.py esol.csv

The file is Delaney's ESOL table, as MoleculeNet distributes it. Atoms are nodes and bonds are
edges. The weights with the best validation error are tested once, beside a ridge regression on the
table's six descriptors.

Expect a test RMSE near 0.62, in log mol/L, against the regression's 1.25, within a minute on two
CPU cores.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from rdkit import Chem
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from flowtrain import (
    ModelDesc,
    ParamRestore,
    Predictor,
    SyncMultiDeviceTrainer,
    TrainConfig,
    tracked,
)
from flowtrain.callbacks import InferenceRunner, MinSaver, ModelSaver, PeriodicTrigger, ScalarStats
from flowtrain.dataflow import BatchGraphs, DataFromList

TARGET = "measured log solubility in mols per litre"
DESCRIPTORS = [
    "Minimum Degree",
    "Molecular Weight",
    "Number of H-Bond Donors",
    "Number of Rings",
    "Number of Rotatable Bonds",
    "Polar Surface Area",
]
ELEMENTS = ["C", "N", "O", "F", "P", "S", "Cl", "Br", "I"]
BONDS = [1.0, 1.5, 2.0, 3.0]  # single, aromatic, double and triple
BATCH, GROUPS = 32, 4  # up to four devices get molecules of their own
SIZES = [(224, 480), (512, 1024)]  # nodes and edges in a group; the second is for rare large ones


class MessagePassing(nn.Module):
    width: int = 64
    rounds: int = 3

    @nn.compact
    def __call__(self, graph: Any) -> jax.Array:
        """One number for each molecule of a joined graph."""
        nodes = nn.Dense(self.width)(graph["nodes"])
        for _ in range(self.rounds):
            sent = nn.Dense(self.width)(nodes)[graph["senders"]]
            messages = nn.silu(sent + nn.Dense(self.width)(graph["edges"]))
            received = jax.ops.segment_sum(messages, graph["receivers"], len(nodes))
            update = nn.Dense(self.width)(jnp.concatenate([nodes, received], -1))
            nodes = nn.LayerNorm()(nodes + nn.silu(update))
        counts = graph["node_counts"][:, None]
        sums = jax.ops.segment_sum(nodes, graph["node_graph"], len(counts))
        pooled = jnp.concatenate([sums / 10, sums / counts], -1)
        return nn.Dense(1)(nn.silu(nn.Dense(self.width)(pooled)))[:, 0]


class Model(ModelDesc):
    def __init__(self, steps: int) -> None:
        self.steps = steps

    def build(self, rngs: Any) -> nn.Module:
        shared = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
        return nn.vmap(MessagePassing, **shared)()  # the same weights for each group

    def forward(self, net: nn.Module, batch: Any, ctx: Any) -> jax.Array:
        return net(batch)

    def loss(self, outputs: jax.Array, batch: Any, ctx: Any) -> dict[str, jax.Array]:
        return {"loss": (outputs - batch["y"]) ** 2}

    def optimizer(self) -> optax.GradientTransformation:
        # No clipping: with it, training here blows differences of rounding up to another curve.
        schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, self.steps // 20, self.steps)
        return tracked(optax.adamw, schedule, weight_decay=0.05)


def atom_features(atom: Chem.Atom) -> list[float]:
    return [
        *(atom.GetSymbol() == element for element in ELEMENTS),
        *(atom.GetDegree() == count for count in range(5)),
        *(atom.GetTotalNumHs() == count for count in range(4)),
        atom.GetFormalCharge(),
        atom.GetIsAromatic(),
        atom.IsInRing(),
    ]


def bond_features(bond: Chem.Bond) -> list[float]:
    order = bond.GetBondTypeAsDouble()
    return [*(order == kind for kind in BONDS), bond.GetIsConjugated(), bond.IsInRing()]


def to_graph(row: dict[str, str]) -> dict[str, Any]:
    """Each bond is two edges, one in each direction."""
    molecule = Chem.MolFromSmiles(row["smiles"].strip())
    if molecule is None or not molecule.GetNumAtoms():
        raise ValueError(
            f"{row['smiles']!r} is not a molecule's SMILES. Correct or remove its row."
        )
    bonds = list(molecule.GetBonds())
    starts = [bond.GetBeginAtomIdx() for bond in bonds]
    ends = [bond.GetEndAtomIdx() for bond in bonds]
    return {
        "nodes": np.float32([atom_features(atom) for atom in molecule.GetAtoms()]),
        "edges": np.float32([bond_features(bond) for bond in bonds] * 2).reshape(
            -1, len(BONDS) + 2
        ),
        "senders": starts + ends,
        "receivers": ends + starts,
        "y": np.float32(row[TARGET]),
    }


def split(rows: list[Any]) -> list[list[Any]]:
    """Training, validation and test rows, about 8:1:1. A molecule listed twice stays together."""
    names = [Chem.CanonSmiles(row["smiles"].strip(), useChiral=False) for row in rows]
    distinct = list(dict.fromkeys(names))
    tenths = dict(
        zip(distinct, np.random.RandomState(0).permutation(len(distinct)) % 10, strict=True)
    )
    parts = [range(8), [8], [9]]
    return [
        [row for row, name in zip(rows, names, strict=True) if tenths[name] in part]
        for part in parts
    ]


def batches(rows: list[Any], shuffle: bool = False) -> BatchGraphs:
    graphs = DataFromList([to_graph(row) for row in rows], shuffle=shuffle)
    return BatchGraphs(graphs, BATCH, SIZES, groups=GROUPS)


def ridge(train: list[Any], test: list[Any]) -> np.ndarray:
    """The baseline's predictions. It chooses its penalty by leaving out training rows."""
    model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 3, 13)))
    model.fit(columns(train, DESCRIPTORS), columns(train, [TARGET])[:, 0])
    return model.predict(columns(test, DESCRIPTORS))


def columns(rows: list[Any], names: list[str]) -> np.ndarray:
    return np.array([[float(row[name]) for name in names] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="the ESOL table, as a CSV file")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0, help="the split does not depend on it")
    parser.add_argument("--log-dir", default="train_log/molecules")
    args = parser.parse_args()

    with args.table.open(newline="", encoding="utf-8-sig") as file:
        train, validation, test = split(list(csv.DictReader(file)))
    model = Model(steps=args.epochs * (len(train) // BATCH))
    config = TrainConfig(
        model=model,
        dataflow=batches(train, shuffle=True),
        callbacks=[
            PeriodicTrigger(ModelSaver(), every_k_epochs=10),
            InferenceRunner(batches(validation), ScalarStats("loss")),
            MinSaver("validation_loss"),
        ],
        max_epoch=args.epochs,
        seed=args.seed,
        log_dir=args.log_dir,
    )
    SyncMultiDeviceTrainer(config).train()

    best = Predictor(model, ParamRestore(f"{args.log_dir}/min-validation_loss"))
    network = np.concatenate([outputs.ravel() for outputs in best.map(batches(test))])
    for name, predicted in (("network", network), ("ridge regression", ridge(train, test))):
        error = np.sqrt(np.mean((predicted - columns(test, [TARGET])[:, 0]) ** 2))
        print(f"Test RMSE of the {name} on {len(test)} molecules: {error:.3f}")


if __name__ == "__main__":
    main()
