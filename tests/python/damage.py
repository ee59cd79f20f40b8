"""Changes a dummy's weights in place, as an edit or an accident would."""

import json
import struct

import numpy as np


def overwrite(folder, name, row, value):
    """Sets the first number of a row, in the first F32 tensor whose name holds `name`."""
    with open(folder / "model.safetensors", "r+b") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        entry = next(v for k, v in json.loads(file.read(size)).items() if name in k)
        file.seek(8 + size + entry["data_offsets"][0] + 4 * row * entry["shape"][-1])
        file.write(np.float32(value).tobytes())
