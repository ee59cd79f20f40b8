"""Jobs over a Ray Dataset on two nodes, against one process."""

import json
import os
import signal
from itertools import count

import numpy as np
import pytest
from bindings.test_export import files
from package import gander as package
from ray_cluster import CORES, descendants, outward_sockets, two_nodes

from gander import export

pytestmark = pytest.mark.slow

TEXTS = [f"Goose {i}" + " flies" * (i % 5) for i in range(48)]
BATCH = 4
SAMPLING = {"temperature": 1, "stop_at_eos": False}


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def model(thinker):
    return package.load(thinker[0], threads=1)


@pytest.fixture
def jobs(cluster):
    from gander import ray

    return ray


@pytest.fixture
def dataset(cluster):
    import ray.data

    return ray.data.from_items([{"id": i, "text": text} for i, text in enumerate(TEXTS)])


@pytest.fixture
def pool(jobs, thinker, tmp_path):
    """Two workers, of which a node fits one. The second batch to reach either kills that worker."""

    class Watched(jobs.Pool):
        def load(self):
            import ray

            def note_and_perhaps_die(value, hook):
                if 0 not in hook.positions:  # A generated token, of a batch that was counted.
                    return
                with open(tmp_path / "batches", "a") as log:
                    print(json.dumps([node, os.getpid()]), file=log)
                if next(batches) == 1 and not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)

            model, batches = super().load(), count()
            node = ray.get_runtime_context().get_node_id()
            model.add_hook("blocks.1.hook_resid_pre", note_and_perhaps_die, reads_only=True)
            return model

    yield Watched(thinker[0], workers=2, threads=CORES - 1)
    nodes, workers = zip(
        *map(json.loads, (tmp_path / "batches").read_text().splitlines()), strict=True
    )
    assert (tmp_path / "killed").exists() and len(nodes) > len(TEXTS) // BATCH
    assert len(set(nodes)) == 2 and len(set(workers)) >= 2


def by_id(dataset):
    rows = sorted(dataset.take_all(), key=lambda row: row["id"])
    assert [row["text"] for row in rows] == TEXTS
    return rows


def test_generation_survives_a_killed_worker(jobs, dataset, pool, model):
    rows = by_id(
        jobs.generate(dataset, pool, 8, column="text", batch_size=BATCH, seed=3, **SAMPLING)
    )
    assert len({row["seed"] for row in rows}) == len(TEXTS)
    for row in rows:
        alone = model.generate(
            row["text"], 8, seed=row["seed"], return_type="completion", **SAMPLING
        )
        got = [row[name] for name in ("reply", "reply_tokens", "reply_logprobs", "finish")]
        assert package.Completion(*got) == alone


def test_scoring_survives_a_killed_worker(jobs, dataset, pool, model):
    for row in by_id(jobs.score(dataset, pool, batch_size=BATCH)):
        alone = model.score(row["text"])[0, 1:]
        assert (row["logprobs"], row["logprob"]) == (alone.tolist(), alone.sum(dtype=np.float64))


def test_an_export_survives_a_killed_worker(jobs, dataset, pool, model, tmp_path):
    hooks = package.Select("*.hook_resid_post", layers=[0, 3])
    options = {"hooks": hooks, "states": "state.1", "state_heads": 2, "shard_size": BATCH}
    assert len(jobs.export(dataset, pool, tmp_path / "spread", **options)) == len(TEXTS)
    export.write(model, TEXTS, tmp_path / "alone", **options)
    assert files(tmp_path / "spread") == files(tmp_path / "alone")


def test_a_row_may_bring_its_ids_and_seed(jobs, thinker, model):
    import ray.data

    dataset = ray.data.from_items([{"prompt": [5, 6, 7], "seed": seed} for seed in (1, 2)])
    pool = jobs.Pool(thinker[0], workers=1, options={"precision": "exact"})
    exact = package.load(thinker[0], threads=1, precision="exact")
    for row in jobs.generate(dataset, pool, **SAMPLING).take_all():
        alone = exact.generate([5, 6, 7], seed=row["seed"], return_type="completion", **SAMPLING)
        assert row["reply_logprobs"] == alone.logprobs


def test_without_a_seed_each_row_and_job_draws_afresh(jobs, thinker, model):
    import ray.data

    dataset, pool = ray.data.from_items([{"prompt": "Goose"}] * 3), jobs.Pool(thinker[0], workers=1)
    rows = [
        row
        for seed in (None, -1)
        for row in jobs.generate(dataset, pool, 16, batch_size=2, seed=seed, **SAMPLING).take_all()
    ]
    assert len({tuple(row["reply_tokens"]) for row in rows}) == 6
    for row in rows:
        again = model.generate("Goose", 16, seed=row["seed"], return_type="completion", **SAMPLING)
        assert again.tokens == row["reply_tokens"]


def test_mistakes_are_named(jobs, dataset, thinker, tmp_path):
    from ray.exceptions import RayError

    with pytest.raises(TypeError, match="did you mean precision"):
        jobs.Pool(thinker[0], 1, options={"precison": "exact"})
    pool = jobs.Pool(thinker[0], 1)
    with pytest.raises(TypeError, match="did you mean temperature"):
        jobs.generate(dataset, pool, temprature=0)
    with pytest.raises(RayError, match='no column "prompt"'):
        jobs.generate(dataset, pool).take_all()
    with pytest.raises(RayError, match="absent"):
        jobs.score(dataset, jobs.Pool(tmp_path / "absent.gguf", 1)).take_all()


def test_the_cluster_keeps_to_loopback(cluster):
    assert len(descendants("raylet/raylet")) == 2
    assert not descendants("dashboard/dashboard.py") and not outward_sockets()
