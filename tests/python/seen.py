"""A prompt with images, and the logits that a float64 model gives for it."""

import numpy as np
from PIL import Image

SIDE = 8  # Of a token, in pixels.


def noise(rows, columns, seed=0):
    return np.random.RandomState(seed).randint(
        256, size=(SIDE * rows, SIDE * columns, 3), dtype="B"
    )


def image_options(folder, images):
    options = []
    for i, pixels in enumerate(images):
        Image.fromarray(pixels).save(folder / f"{i}.png")
        options += ["--image", folder / f"{i}.png"]
    return options


class Case:
    """A tall image of more than a page of patches, a single token, and a wide one."""

    def __init__(self, model, folder, layout="hf"):
        self.path, self.tokens = model.write(folder, layout), model.tokens(5, 3, 0, 9)
        self.images = [noise(7, 3), noise(1, 1, 1), noise(2, 5, 2)]
        self.options = image_options(folder, self.images)
        self.prompt = model.expand(self.tokens, self.images)
        self.logits = model.forward(self.prompt)["logits"]

    def trace(self, gander, *options, **how):
        return gander.trace(self.path, self.tokens, *self.options, *options, **how)
