"""The stages that suit any kind of data.

- `basic`: mapping, batching, shuffling, caching, prefetching and inspecting.
- `combine`: repeating, concatenating, joining and mixing dataflows.
- `padding` and `graphs`: batches of examples that differ in size.
"""
