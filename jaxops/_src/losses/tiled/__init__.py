"""The ops on a model's last layer, a tile of logits at a time, for every back end.

`cross_entropy`, `log_probs` and `divergence` say what to do with one tile. `token_tiles` and
`class_tiles` are the loops that they hand it to, as `plan` cuts them to fit `memory`.
"""
