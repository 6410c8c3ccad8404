"""The image augmentors, which users reach as `flowtrain.dataflow.imgaug`. Start with `base`."""
