# Settings for get_config in haiku_mlp.py. Flags win over them.
hidden: [128, 64]
dropout: 0.1
lr: 5e-3
epochs: 20
