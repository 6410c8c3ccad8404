"""`next_token_loss` against labels that are listed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flowtrain import next_token_loss

IDS = [3, 1, 4, 1, 5, 2]
LOGITS = np.random.default_rng(0).normal(size=(1, 6, 7)).astype(np.float32)


@pytest.mark.parametrize(
    ("fields", "labels"),
    [
        ({}, [1, 2, 3, 4, 5]),
        ({"segment_ids": [1, 1, 2, 2, 0, 0]}, [1, 3]),
        ({"segment_ids": [1, 1, 1, 2, 2, 0], "loss_mask": [0, 0, 1, 1, 1, 1]}, [2, 4]),
        ({"mask": [True, True, True, False, False, False]}, [1, 2]),
        ({"mask": [0, 0, 0, 1, 1, 1]}, [4, 5]),
        ({"ids_valid": [True, True, False, False, False, False]}, [1]),
    ],
)
def test_the_labels_and_their_losses(fields, labels):
    batch = {name: np.array([row]) for name, row in {"ids": IDS, **fields}.items()}
    nats, weights = next_token_loss(LOGITS, batch)
    assert (weights[0].nonzero()[0] + 1).tolist() == labels
    chances = np.exp(LOGITS[0]) / np.exp(LOGITS[0]).sum(-1, keepdims=True)
    expected = [-np.log(chances[at - 1, IDS[at]]) for at in labels]
    np.testing.assert_allclose(nats[weights != 0], expected, rtol=1e-5)


def test_padding_may_be_any_number_and_half_precision_is_widened():
    batch = {"ids": np.array([[3, 1, 4, -100, -100, 99]]), "mask": np.arange(6)[None] < 3}
    nats, _ = jax.jit(next_token_loss)(jnp.bfloat16(LOGITS), batch)
    assert nats.dtype == np.float32
    assert np.isfinite(nats).all()


def test_shifted_logits_are_refused():
    with pytest.raises(ValueError, match="shift nothing"):
        next_token_loss(LOGITS[:, :-1], {"ids": np.array([IDS])})
