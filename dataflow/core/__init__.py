"""What every source and stage is built on.

Each public stage wraps a `Node`, and the nodes of a pipeline form a tree. A node's inputs are its
parents. Its output depends only on the seed, the pass number and the position in the pass, which is
what lets any worker load any part of the data, and lets a run resume exactly.

The pipeline:

- `node`: the `Node` interface. Start reading here.
- `flow`: `DataFlow` and `Stage`, which wrap a node, and the nodes for a user's own dataset.
- `chunk`: the groups of datapoints that nodes exchange, and cursors for resuming.
- `keys`: stateless random numbers and permutations.
- `pool`: the threads and processes of `PrefetchData`.

The nodes that several stages share:

- `primitives`: nodes with at most one input, which load, shuffle, map and batch.
- `combinators` and `mixture`: nodes that combine several inputs, in turn or at random.
- `columns`, `files` and `foreign`: arrays, a corpus's files, and Grain's or Hugging Face's streams.

The data:

- `values`, `datapoints` and `batches`: one field, one example, and a batch as the model gets it.
- `checksums`: recognising a value in another launch.
- `warn`: warnings that are logged once.
"""
