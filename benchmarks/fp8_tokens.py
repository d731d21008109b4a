"""The share of the tokenizer's tokens that differ from eager's under autocast: `python benchmarks/fp8_tokens.py`."""

import torch

import rowforge
from rowforge.models import shape_tokenizer
from rowforge.tools.precision import Autocast

if __name__ == "__main__":
    config, gpu = shape_tokenizer.PRESETS["dump"], torch.device("cuda")
    model = Autocast(shape_tokenizer.build(config).tokenizer.to(gpu), gpu)
    points = shape_tokenizer.example_inputs(config)[0].to(gpu)
    for precision in ("exact", "fp8"):
        tokens, _ = rowforge.compile(model, (points[:2],), precision=precision)(points)
        print(f"{precision}: {(tokens != model(points)[0]).float().mean():.2%} of {tokens.numel()} tokens differ")
