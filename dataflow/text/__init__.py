"""From a corpus's files to rows of tokens.

- `sources`: text, JSON Lines and Parquet files.
- `tokens` and `token_cache`: tokenising once, and the cache on disk that holds the result.
- `chat`: conversations, by way of a tokenizer's chat template.
- `packing`: several documents in each row of one length.
"""
