"""Datasets as rows that can be read in any order.

- `image_table`: images that a CSV file or a DataFrame lists.
- `records`: writing and reading ArrayRecord files.
- `splits`: dividing the rows into parts and folds.
"""
