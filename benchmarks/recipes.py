"""Check the `quick` preset's hyperparameters on an image dataset, with `Evaluator`.

python -m benchmarks.recipes PHOTOS_OR_CACHE OUT [SIZE]
"""

import sys
from functools import partial

import torch

from miniddpm.all import Evaluator, Muon, Sampler, open_data, train, trapezoid

STEPS = 1000
BASE_OPTIONS = {"augment": "none", "early_steps": 0}
OPTIMISERS = {
    "quick": {},
    "AdamW at 2e-3": {"opt_func": partial(torch.optim.AdamW, fused=True), "lr": 2e-3},
    "Muon at 0.015, no decay": {"opt_func": partial(Muon, adam_share=0.13), "lr": 0.015, "sched": trapezoid},
}
STRONG_GUIDANCE = {"guidance": 3.0, "guide_levels": (0.0, 0.9)}
SAMPLERS = {
    "no guidance": {"guidance": 1.0},
    "guidance 2.5 up to 0.62": {"guidance": 2.5, "guide_levels": (0.0, 0.62)},
    "ab2, 10 steps, guidance 1.6": {"sampler": Sampler("ab2", 10, guidance=1.6, spacing=1.5)},
}


def main(source, out, size=None):
    data = open_data(source, size and int(size))
    runs = {
        name: train(data, f"{out}/{i}", steps=STEPS, **BASE_OPTIONS, **options)
        for i, (name, options) in enumerate(OPTIMISERS.items())
    }
    evaluator = Evaluator(runs["quick"], data, 160 if data.vae else 1000)
    reports = {name: evaluator(run, **STRONG_GUIDANCE) for name, run in runs.items()}
    reports |= {name: evaluator(runs["quick"], **settings) for name, settings in SAMPLERS.items()}
    print(f"{evaluator.n} samples; features: {evaluator.extractor.name}")
    for name, scores in {"real": evaluator.real, **{name: report.scores for name, report in reports.items()}}.items():
        print(f"{name:<30}", *(f"{key} {value:<8.3g}" for key, value in scores.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
