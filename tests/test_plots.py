"""Image grids and animations."""

import matplotlib.pyplot as plt
import pytest
import torch

from miniddpm.all import *


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("image_count", [1, 5, 7, 10])
@pytest.mark.parametrize("layout", [{}, {"nrows": 3}, {"ncols": 4}])
def test_show_images_plots_each_image_once(image_count, layout):
    show_images(
        [torch.full((1, 2, 2), i, dtype=torch.uint8) for i in range(image_count)],
        titles=["$_$"] * image_count,
        **layout,
    )
    plt.gcf().canvas.draw()
    assert [int(ax.images[0].get_array()[0, 0]) for ax in plt.gcf().axes if ax.images] == list(range(image_count))


def test_animation_has_one_frame_per_step():
    from PIL import Image

    animate_path([torch.rand(4, 1, 8, 8) for _ in range(5)], "path.gif")
    assert Image.open("path.gif").n_frames == 5


def test_figure_renders_in_notebook_without_pyplot():
    from IPython.core.formatters import DisplayFormatter

    mime_bundle, _ = DisplayFormatter().format(image_grid(torch.rand(2, 1, 4, 4)))
    assert "image/png" in mime_bundle
