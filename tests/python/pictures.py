"""Image files for tests, and what Pillow and NumPy make of them."""

import io
import math
import struct
import zlib

import numpy as np
from PIL import Image, ImageOps

ORIENTATION = 0x112
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # PNG's colour types.
PNG_CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
# Each pass's first column and row, and its steps across and down.
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
ADAM7 += [(0, 1, 1, 2)]


def noise(width, height, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def picture(mode="RGB", size=(37, 22), seed=0):
    return Image.frombytes(mode, size, noise(*size, Image.getmodebands(mode), seed).tobytes())


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x10F] = "A maker, whose tag comes first"
    tags[ORIENTATION] = orientation
    return tags.tobytes()


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_file(width, height, depth, colour, rows, before=b"", after=b"", interlaced=False):
    """`before` and `after` are chunks that go on either side of the pixels."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced))
    pixels = chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + chunk(b"IEND")


def png_of(samples, depth, colour, interlaced=False, **chunks):
    """Any kind of PNG, of which Pillow writes only some, from [height, width, channels]."""
    rows = b""
    for x, y, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        for row in samples[y::down, x::across]:
            bits = row.reshape(-1, 1) >> np.arange(depth)[::-1] & 1
            rows += b"\0" + np.packbits(bits).tobytes() if row.size else b""
    return png_file(*samples.shape[1::-1], depth, colour, rows, interlaced=interlaced, **chunks)


def over_white(colours, alpha):
    colours, alpha = colours.astype(int), alpha.astype(int)
    return ((colours * alpha + 255 * (255 - alpha) + 127) // 255).astype(np.uint8)


def as_pillow_sees(file):
    pixels = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA"))
    return over_white(pixels[..., :3], pixels[..., 3:])


def scaled_size(width, height, multiple, least, most):
    sides = [round(side / multiple) for side in (width, height)]
    area = math.prod(sides) * multiple**2
    if area > most:
        shrink = math.sqrt(width * height / most)
        sides = [max(1, math.floor(side / shrink / multiple)) for side in (width, height)]
    elif area < least:
        grow = math.sqrt(least / (width * height))
        sides = [math.ceil(side * grow / multiple) for side in (width, height)]
    return [side * multiple for side in sides]


def scaled_axis(pixels, axis, n_out):
    n_in = pixels.shape[axis]
    if n_in == n_out:
        return pixels
    scale = n_in / n_out
    x = abs(np.arange(n_in) + 0.5 - (np.arange(n_out)[:, None] + 0.5) * scale) / max(scale, 1)
    near, far = 1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2
    weights = np.where(x < 1, near, np.where(x < 2, far, 0))
    weights /= weights.sum(1, keepdims=True)
    bits = next((p for p in range(22) if int(2 ** (p + 1) * weights.max() + 0.5) >= 2**15), 22)
    weights = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    sums = np.moveaxis(np.tensordot(weights, pixels, (1, axis)), 0, axis)
    return np.clip((sums + 2 ** (bits - 1)) // 2**bits, 0, 255).astype(np.uint8)


def scaled(pixels, multiple, least, most):
    """What Qwen2-VL's processor makes of [height, width, 3], with areas from `least` to `most`."""
    width, height = scaled_size(*pixels.shape[1::-1], multiple, least, most)
    return scaled_axis(scaled_axis(pixels, 1, width), 0, height)
