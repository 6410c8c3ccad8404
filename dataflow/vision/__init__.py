"""From image files to augmented batches.

- `sources` and `decoding`: reading images and masks.
- `augment`: the stage that runs the `augmentors`.
- `mixup`: blending the examples of a batch.
- `preview`: drawing a batch.
"""
