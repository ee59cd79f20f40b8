"""Many machines: jobs over a Ray Dataset with one model in each worker, and replicas for Ray Serve.

>>> replies = gander.ray.generate(dataset, gander.ray.Pool(MODEL, workers=8))
"""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ImportError('gander.ray needs Ray; pip install "gander-llm[ray]"')

from gander.ray._jobs import Pool, export, generate, score
from gander.ray._serve import application

__all__ = ["Pool", "application", "export", "generate", "score"]
