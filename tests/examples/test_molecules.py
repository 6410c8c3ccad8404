import csv
import re
from pathlib import Path

import numpy as np
import pytest

from tests.examples.support import load
from tests.helpers import ROOT, python, stats_rows


def write_table(molecules):
    """Chains of 1 to 20 carbons with five endings, and made-up numbers. Methane has no bond."""
    rng = np.random.default_rng(0)
    with Path("table.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["smiles", molecules.TARGET, *molecules.DESCRIPTORS])
        for length in range(1, 21):
            for number, ending in enumerate(["", "O", "N", "Cl", "c1ccccc1"]):
                writer.writerow(["C" * length + ending, number - length / 4, *rng.normal(size=6)])


@pytest.mark.slow
def test_the_curve_is_the_same_on_one_device_and_on_four():
    write_table(load("molecules"))
    curves, errors = [], []
    for devices in ("1", "4"):
        arguments = ["table.csv", "--epochs", 10, "--log-dir", devices]
        done = python(ROOT / "examples/molecules.py", *arguments, JAX_NUM_CPU_DEVICES=devices)
        errors.append(float(re.search(r"network on 10 molecules: (\S+)", done.stdout)[1]))
        rows = stats_rows(devices)
        curves.append([row[n] for n in ("loss", "validation_loss") for row in rows if n in row])
    assert len(curves[0]) == 20 + 10
    np.testing.assert_allclose(*curves, rtol=1e-4)
    assert errors[0] == pytest.approx(errors[1], abs=2e-3)
    assert curves[0][19] < curves[0][0] / 2


@pytest.mark.slow
def test_no_molecule_of_esol_is_in_two_parts_and_any_group_fits(real_data):
    molecules = load("molecules")
    with (real_data / "esol.csv").open(newline="") as file:
        parts = molecules.split(list(csv.DictReader(file)))
    names = [{molecules.Chem.CanonSmiles(row["smiles"].strip()) for row in part} for part in parts]
    assert sum(map(len, parts)) == 1128
    assert sum(map(len, names)) == len(set.union(*names))
    graphs = [molecules.to_graph(row) for part in parts for row in part]
    for field, size in zip(("nodes", "edges"), molecules.SIZES[-1], strict=True):
        largest = sorted(len(graph[field]) for graph in graphs)[::-1]
        assert sum(largest[: molecules.BATCH // molecules.GROUPS]) < size
