"""Decoding and scaling images, against Pillow and NumPy."""

import hashlib
import io
import resource
import struct
import subprocess
import zlib

import numpy as np
import pictures
import pytest
from pictures import as_pillow_sees, chunk, exif, noise, over_white, picture, png_file, saved
from PIL import Image

KINDS = {
    "png": ("PNG", {}),
    "jpeg": ("JPEG", {}),
    "progressive": ("JPEG", {"progressive": True}),
    "lossy": ("WEBP", {}),
    "lossless": ("WEBP", {"lossless": True}),
}
SIDE = 8192  # Of the largest square.


def file_of(kind, image=None, **options):
    return saved(image or picture(), KINDS[kind][0], **KINDS[kind][1], **options)


class Checker:
    """Runs check_picture, under caps that are far below what the largest image takes."""

    def __init__(self, gander):
        self.path = gander.path.parent / "tests" / "c" / "check_picture"
        self.is_sanitized = b"__asan_init" in self.path.read_bytes()  # It reserves terabytes.

    def run(self, data, *arguments):
        def cap():
            resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
            if not self.is_sanitized:
                resource.setrlimit(resource.RLIMIT_DATA, (32 << 20, 32 << 20))

        command = [self.path, *map(str, arguments or ["decode"])]
        return subprocess.run(command, input=data, capture_output=True, preexec_fn=cap)

    def __call__(self, data, *arguments):
        run = self.run(data, *arguments)
        assert (run.returncode, run.stderr) == (0, b"")
        return np.asarray(Image.open(io.BytesIO(run.stdout)))

    def refusal(self, data, *arguments):
        run = self.run(data, *arguments)
        assert (run.returncode, run.stdout) == (1, b"")
        (line,) = run.stderr.decode().splitlines()
        return line

    def agrees(self, file):
        np.testing.assert_array_equal(self(file), as_pillow_sees(file))


@pytest.fixture(scope="module")
def decode(gander):
    return Checker(gander)


# ---- PNG ----

DEPTHS = {pictures.GREY: (1, 2, 4, 8, 16), pictures.PALETTE: (1, 2, 4, 8)}


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize("colour", pictures.PNG_CHANNELS)
def test_every_kind_of_png(decode, colour, interlaced):
    """Pillow clips 16-bit grey and misreads some colour keys, so NumPy gives the answers."""
    random, channels = np.random.default_rng(0), pictures.PNG_CHANNELS[colour]
    for depth in DEPTHS.get(colour, (8, 16)):
        samples = random.integers(0, 2**depth, (11, 13, channels))
        values = samples >> 8 if depth == 16 else samples * 255 // (2**depth - 1)
        before, alpha = b"", np.array(255)
        transparency = samples[0, 0].astype(">u2").tobytes()
        keyed = 255 * (samples != samples[0, 0]).any(-1, keepdims=True)
        if colour == pictures.PALETTE:
            palette = noise(2**depth, 1, 4)[0]
            palette[-1, 3] = 255  # tRNS may end early.
            before = chunk(b"PLTE", palette[:, :3].tobytes())
            transparency = palette[:-1, 3].tobytes()
            values, keyed = np.split(palette[samples[..., 0]], [3], -1)
        if channels % 2 == 0:
            values, alpha = np.split(values, [channels - 1], -1)
        cases = [(before, alpha)]
        if channels % 2:
            cases += [(before + chunk(b"tRNS", transparency), keyed)]
        for before, alpha in cases:
            got = decode(pictures.png_of(samples, depth, colour, interlaced, before=before))
            np.testing.assert_array_equal(got, over_white(values, alpha) * np.ones(3), str(depth))


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_pillows_pngs(decode, mode):
    source = picture("RGBA", (200, 150))  # Large enough for several chunks of pixels.
    decode.agrees(saved(source.convert(mode), "PNG"))


def test_exif_may_follow_the_pixels(decode):
    file = pictures.png_of(noise(5, 3), 8, pictures.RGB, after=chunk(b"eXIf", exif(6)[6:]))
    np.testing.assert_array_equal(decode(file), np.rot90(noise(5, 3), -1))


def test_a_pngs_other_chunks_cost_nothing(decode):
    bomb = b"name\0\0" + zlib.compress(bytes(64 << 20))
    chunks = chunk(b"iCCP", bomb) + chunk(b"zTXt", bomb) * 20 + chunk(b"tEXt", b"a\0b") * 20_000
    chunks += chunk(b"gAMA", b"wrong size")
    file = pictures.png_of(noise(5, 3), 8, pictures.RGB, before=chunks, after=chunks)
    np.testing.assert_array_equal(decode(file + b"trailing"), noise(5, 3))


# ---- JPEG ----


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_jpegs(decode, mode, progressive):
    for options in [{"subsampling": n} for n in range(3)] + [{"restart_marker_blocks": 2}]:
        decode.agrees(saved(picture(mode), "JPEG", progressive=progressive, **options))


def test_adobes_colour_spaces(decode):
    decode.agrees(saved(picture(), "JPEG", keep_rgb=True))
    cmyk = saved(picture("CMYK"), "JPEG")
    transform = cmyk.index(b"Adobe") + 11
    ycck = cmyk[:transform] + b"\2" + cmyk[transform + 1 :]
    assert (decode(ycck) != decode(cmyk)).any()
    decode.agrees(ycck)


def test_harmless_quirks_of_jpegs(decode):
    file = file_of("jpeg")
    tables, scan_end = file.index(b"\xff\xdb"), file.index(b"\xff\xda") + 14
    thumbnail = b"Exif\0\0" + file
    for quirky in (
        file + b"\0\0\0\x18ftypmp42 a motion photo \xff\xd8",
        file[:-2] + b"\x12\x34" * 5 + file[-2:],
        file[:-2] + bytes(500) + b"\xff" + file[-2:],
        file[:tables] + b"bytes that belong to no segment" + file[tables:],
        file.replace(b"JFIF\0\1", b"JFIF\0\3"),
        file[: scan_end - 3] + bytes(3) + file[scan_end:],  # No range of coefficients.
        file[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + file[2:],
    ):
        np.testing.assert_array_equal(decode(quirky), as_pillow_sees(file))


def test_a_jpeg_has_only_so_many_scans(decode):
    file = file_of("progressive")
    scan = file[file.rindex(b"\xff\xda") : -2]
    assert "more than 100 scans" in decode.refusal(file[:-2] + scan * 100 + file[-2:])


def test_rare_kinds_of_jpeg_are_named(decode):
    file = file_of("jpeg")
    assert "arithmetic" in decode.refusal(file.replace(b"\xff\xc0", b"\xff\xc9", 1))
    twelve_bits = file.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c", 1)
    assert decode.refusal(twelve_bits).startswith("unsupported:")


# ---- WebP, and what the formats share ----


@pytest.mark.parametrize("kind", ["lossy", "lossless"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_webps(decode, kind, mode):
    decode.agrees(file_of(kind, picture(mode)))
    decode.agrees(file_of(kind, picture(mode)) + b"trailing")


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "MPO"])
def test_the_first_of_several_frames(decode, kind):
    first = Image.new("RGBA", (60, 40))  # WebP stores only the part that is not transparent.
    first.paste(picture(), (10, 6))
    frames = [first, picture("RGBA", first.size, seed=1)]
    frames = [frame.convert("RGB") for frame in frames] if kind == "MPO" else frames
    file = saved(frames[0], kind, save_all=True, append_images=frames[1:], lossless=True)
    assert Image.open(io.BytesIO(file)).n_frames == 2
    decode.agrees(file)


@pytest.mark.parametrize("kind", ["png", "jpeg", "lossless"])
def test_every_orientation(decode, kind):
    image = picture(size=(70, 131))
    files = [file_of(kind, image, exif=exif(n, "<>"[n % 2])) for n in range(10)]
    for file in files:
        decode.agrees(file)
    assert len({decode(file).tobytes() for file in files}) == 8


def test_damaged_exif_turns_nothing(decode):
    sound = exif(6)
    far = sound[:10] + b"\xff" * 4 + sound[14:]
    for damaged in (far, *(sound[:length] for length in range(6, 40, 3))):
        assert decode(file_of("jpeg", exif=damaged)).shape == (22, 37, 3)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_decoded_pixels(decode, channels):
    pixels = noise(37, 22, channels)
    file = saved(Image.fromarray(pixels.squeeze()), "PNG")
    got = decode(pixels.tobytes(), "pixels", 37, 22, channels)
    np.testing.assert_array_equal(got, as_pillow_sees(file))


def test_impossible_arrays(decode):
    assert "5 channels" in decode.refusal(bytes(5), "pixels", 1, 1, 5)
    assert "no pixels" in decode.refusal(b"", "pixels", 3, 0, 3)
    assert "the limit is" in decode.refusal(b"", "pixels", 2**32, 2**32, 3)


# ---- Refusals ----


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_refused(decode, kind):
    file = file_of(kind)
    for length in (12, 13, 30, *range(100, len(file), 211), len(file) - 2, len(file) - 1):
        line = decode.refusal(file[:length])
        assert line.startswith("format:") and "truncated" in line


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_lost_its_middle_is_refused(decode, kind):
    file = file_of(kind, picture(size=(99, 99)))
    file = file[: len(file) // 2] + file[-12:]
    if kind.startswith("loss"):  # The lengths agree, so only the decoder can tell.
        file = file[: len(file) // 2 * 2]
        lengths = struct.pack("<I", len(file) - 8), struct.pack("<I", len(file) - 20)
        file = b"RIFF" + lengths[0] + file[8:16] + lengths[1] + file[20:]
    assert decode.refusal(file).startswith("format:")


def test_damage_is_refused(decode):
    png, jpeg = file_of("png"), file_of("jpeg", picture(size=(99, 99)))
    for at in (23, len(png) // 2, len(png) - 17, len(png) - 13):
        assert "damaged" in decode.refusal(png[:at] + bytes([png[at] ^ 1]) + png[at + 1 :])
    assert "damaged" in decode.refusal(png_file(9, 9, 8, pictures.GREY, bytes(89)))
    assert "damaged" in decode.refusal(jpeg[:-2] + jpeg[-1000:])


def claiming(kind, width, height):
    """A small file whose header gives this size."""
    if kind == "png":
        return png_file(width, height, 8, pictures.RGBA, bytes(10_000))
    file = file_of(kind)
    if kind == "lossy":
        return file[:26] + struct.pack("<HH", width, height) + file[30:]
    if kind == "lossless":
        return file[:21] + struct.pack("<I", (width - 1) | (height - 1) << 14) + file[25:]
    at = file.index(b"\xff\xc0" if kind == "jpeg" else b"\xff\xc2") + 5
    return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]


@pytest.mark.parametrize("kind", KINDS)
def test_too_many_pixels(decode, kind):
    line = decode.refusal(claiming(kind, SIDE + 1, SIDE))
    assert line.startswith(f"unsupported: the image is 8193 x 8192, but the limit is {SIDE**2}")


@pytest.mark.parametrize("kind", KINDS)
def test_a_false_size_costs_no_memory(decode, kind, tmp_path):
    """A WebP file of a few bytes can be that large, so it gets pages that it never touches."""
    file = claiming(kind, SIDE, SIDE)
    if not kind.startswith("loss"):
        assert "too little data" in decode.refusal(file)
    command = ["/usr/bin/time", "-qo", tmp_path / "peak", "-f", "%M", decode.path, "decode"]
    assert b"damaged" in subprocess.run(command, input=file, capture_output=True).stderr
    assert decode.is_sanitized or int((tmp_path / "peak").read_text()) < 32 << 10


def test_other_formats_are_named(decode):
    files = {kind: saved(picture(), kind) for kind in ("GIF", "BMP", "TIFF", "AVIF", "PDF")}
    files |= {"HEIC": b"\0\0\0\x18ftypheic", "SVG": b'<svg width="1"/>'}
    for name, file in files.items():
        assert decode.refusal(file).startswith(f"unsupported: the format {name} ")
    assert decode.refusal(b"A goose.").startswith("format: the format is unknown")
    assert "empty" in decode.refusal(b"")


# ---- Scaling and hashing ----


def test_scaling_is_exact(decode):
    random = np.random.default_rng(0)
    sizes = [(1, 1), (15, 15), (48, 80), (64, 64), (64, 75), (75, 64), (1000, 5), (3, 600)]
    sizes += [(1500, 700), *random.integers(2, 400, (20, 2)).tolist()]
    for width, height in sizes:
        pixels = noise(width, height)
        pixels[: height // 2] = pixels[: height // 2] // 128 * 255  # These overshoot.
        for bounds in (32, 1024, 4096), (32, 4096, 1 << 20), (14, 40_000, 50_000):
            got = decode(pixels.tobytes(), "pixels", width, height, 3, *bounds)
            np.testing.assert_array_equal(got, pictures.scaled(pixels, *bounds))


def test_scaling_is_nearly_pillows(decode):
    """Pillow has the same filter with finer weights, so this checks the NumPy version too."""
    image = picture(size=(301, 203))
    got = decode(saved(image, "PNG"), "decode", 32, 1024, 16384)
    want = np.asarray(image.resize((128, 96), Image.Resampling.BICUBIC))
    assert abs(got.astype(int) - want).max() <= 1


def test_a_sliver_is_refused(decode):
    line = decode.refusal(bytes(201), "pixels", 1, 201, 1, 32, 1024, 4096)
    assert "1 x 201" in line and "200 times" in line


def test_the_hash_is_sha256(decode):
    want = hashlib.sha256(struct.pack("=Q", 2) + b"abc").digest()
    assert decode.run(b"c", "hash", "ab").stdout == want
