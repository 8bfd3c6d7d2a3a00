"""Train a conditional model on Fashion-MNIST, and measure the adherence of its samples to the condition.

python -m benchmarks.following upscale|captions|number DATA OUT [STEPS] [NET]

Samples are written to .npz files in OUT with their expected labels, for scoring by a classifier.
"""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F

from miniddpm.all import ImageSet, open_data, train

CLASS_NAMES = "t-shirt,pair of trousers,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot".split(",")
SYNONYMS = "tee,pair of pants,sweater,gown,jacket,flip-flop,blouse,running shoe,handbag,bootie".split(",")
HELD_OUT_PAIR = 3, False  # (label, is_bright): dark dresses are excluded from training


def compute_brightness(images):
    "Return the mean of each image's foreground pixels (values above 16)."
    images = torch.as_tensor(images)
    foreground = images > 16
    return (images * foreground).sum((1, 2, 3)) / foreground.sum((1, 2, 3)).clamp(min=1)


def run_and_print_time(label, func, *args, **kwargs):
    start = time.perf_counter()
    result = func(*args, **kwargs)
    print(f"{label}: {time.perf_counter() - start:.0f} s")
    return result


def evaluate_upscaling(data, out, **options):
    run = run_and_print_time("train", train, data, out, cond="upscale:4", **options)
    indices = np.flatnonzero(data.held_out)[:5000]
    low_resolution = F.avg_pool2d(data.take(indices).float(), 4).round().byte()
    images = run_and_print_time("sample", run.sample, cond=low_resolution, seed=0).images
    np.savez(f"{out}/upscaled.npz", images=images, labels=data.labels[indices])
    error = F.mse_loss(F.avg_pool2d(images.float(), 4), low_resolution.float())
    print(f"PSNR after downsampling: {10 * torch.log10(255**2 / error):.1f} dB")


def evaluate_captions(data, out, **options):
    median_brightness = compute_brightness(data.items).median()
    pairs = list(zip(data.labels.tolist(), (compute_brightness(data.items) > median_brightness).tolist()))
    indices = [i for i, pair in enumerate(pairs) if pair != HELD_OUT_PAIR]

    def format_caption(label, is_bright):
        return f"a {'bright' if is_bright else 'dark'} {CLASS_NAMES[label]}"

    def format_paraphrase(label, is_bright):
        return f"photo of a {'white' if is_bright else 'black'} {SYNONYMS[label]}"

    run = run_and_print_time(
        "train", train, ImageSet(data.take(indices), cond=[format_caption(*pairs[i]) for i in indices]), out, **options
    )
    training_pairs = sorted(set(pairs) - {HELD_OUT_PAIR})
    for name, requested, format_prompt in (
        ("seen", 100 * training_pairs, format_caption),
        ("left-out", 200 * [HELD_OUT_PAIR], format_caption),
        ("reworded", 20 * training_pairs, format_paraphrase),
    ):
        images = run.sample(prompt=[format_prompt(*pair) for pair in requested], seed=0).images
        labels, is_bright = map(torch.tensor, zip(*requested))
        is_correct = (compute_brightness(images) > median_brightness) == is_bright
        np.savez(f"{out}/{name}.npz", images=images, labels=labels, right_brightness=is_correct)
        print(f"{name}: brightness accuracy {is_correct.float().mean():.1%}")


def evaluate_scalar_condition(data, out, **options):
    def compute_area(images):
        return (torch.as_tensor(images) > 16).sum((1, 2, 3))

    run = run_and_print_time("train", train, ImageSet(data.items, cond=compute_area(data.items)), out, **options)
    requested = torch.linspace(200, 550, 500)
    actual = compute_area(run.sample(cond=requested, seed=0).images)
    print(
        f"area: correlation {np.corrcoef(requested, actual)[0, 1]:.3f}, "
        f"mean error {(actual - requested).abs().mean():.1f} pixels"
    )


def main(task, data, out, steps=None, net=None):
    tasks = {"upscale": evaluate_upscaling, "captions": evaluate_captions, "number": evaluate_scalar_condition}
    tasks[task](open_data(data), out, steps=steps and int(steps), net=net, resume=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
