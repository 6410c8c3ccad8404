"""The private implementation of the public sources and stages.

Each public stage wraps a `Node`, and the nodes of a pipeline form a tree. A node's inputs are its
parents. Its output depends only on the seed, the pass number and the position in the pass, which is
what lets any worker load any part of the data, and lets a run resume exactly.

- `node`: the `Node` interface. Start reading here.
- `chunk`: the groups of datapoints that nodes exchange, and cursors for resuming.
- `primitives`: nodes with at most one input, which load, shuffle, map and batch.
- `combinators`: nodes that combine several inputs or several passes.
- `anchors`: streams that resume from a saved state.
- `mixture` and `schedule`: mixing inputs by weights that change.
- `files` and `foreign`: streams from a corpus's files, and from Grain or Hugging Face.
- `token_store` and `rows`: the cache of tokens on disk, and the layout of packed rows.
- `assignment`: which part of a split each example goes to.
- `keys`: stateless random numbers and permutations.
- `datapoints`: reading, copying and stacking the fields of datapoints.
- `values` and `pixels`: turning a field's value, or a PIL image, into an array.
- `columns`: reading the rows of arrays, wherever they lie.
- `fills`: checking the values that padding is filled with.
- `origins`, `digests` and `contents`: what each source reads from, and how that is recognised.
- `pool` and `processes`: the threads and processes of `PrefetchData`.
- `decoding`: reading image files.
- `warn`: warnings that are logged once.
"""
