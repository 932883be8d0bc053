import json
import multiprocessing
import os
import random
from datetime import timedelta

import pytest
import torch.distributed as dist
from lhotse import CutSet

from icefall_stability import StableBucketingSampler
from icefall_stability.sampling import rank_check, sharing

from .corpus import flat, ids, make_cuts, speech

pytestmark = pytest.mark.filterwarnings("ignore:A lambda was passed")


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_ranks_are_even_and_disjoint_whatever_order_each_reads(cuts, make, world_size):
    ranks = []
    for rank in range(world_size):
        source = CutSet.mux(cuts, make_cuts(speech(31), "other"), seed="trng")
        source = source.shuffle(random.Random(rank), buffer_size=40)
        ranks.append(ids(make(source, world_size=world_size, rank=rank)))
    assert len({len(batches) for batches in ranks}) == 1
    assert len(flat(flat(ranks))) == len(set(flat(flat(ranks)))) == 331


def test_ranks_agree_despite_their_own_eager_shuffles_and_random_ids(cuts, build):
    seen = []
    for rank in range(3):
        source = cuts.to_eager().shuffle(random.Random(rank))
        source = source.mix(make_cuts([20] * 5, "noise"), mix_prob=0.5)
        sampler = build(source, world_size=3, rank=rank)
        seen += [cut.supervisions[0].id for batch in sampler for cut in batch]
    assert sorted(seen) == list(cuts.ids)


def test_too_few_cuts_for_the_last_step(caplog):
    def ranks(count, drop_last):
        cuts, settings = make_cuts([10] * count), {"max_duration": 10, "drop_last": drop_last}
        samplers = [
            StableBucketingSampler(cuts, world_size=4, rank=r, **settings) for r in range(4)
        ]
        return [flat(ids(sampler)) for sampler in samplers], samplers[0].get_report()

    batches, report = ranks(6, drop_last=False)
    assert [len(rank) for rank in batches] == [2] * 4 and "repeated: 2 cuts" in report
    assert len(set(flat(batches))) == 8 and sum("_dup" in name for name in flat(batches)) == 2
    batches, report = ranks(6, drop_last=True)
    assert [len(rank) for rank in batches] == [1] * 4 and "skipped: 2 cuts" in report
    assert not caplog.text
    assert not flat(ranks(3, drop_last=True)[0])
    assert "epoch 0 is empty" in caplog.text


class Subclass(StableBucketingSampler):
    def __init__(self, cuts):
        super().__init__(cuts, max_duration=50)


def noting(path):
    """A filter that writes down each cut it is asked about."""

    def keep(cut):
        with open(path, "a") as file:
            print(cut.id, file=file)
        return cut.id not in {"cut-00003", "cut-00150", "cut-00299"}

    return keep


def twice(cuts, path):
    return cuts.filter(noting(path)) + cuts.filter(noting(path))


def late_edit(cut):
    if cut.id == "cut-00200":
        cut.supervisions[0].text = "edited"
    return True


def filters(rank):
    """New ones at each call, since some keep state."""
    durations, rng, rejected = set(), random.Random(0), []
    return {
        "edits": late_edit,
        "keeps state": lambda cut: (
            cut.duration not in durations and not durations.add(cut.duration)
        ),
        "counts late": lambda cut: cut.id != "cut-00200" or rejected.append(cut.id),
        "own generator": lambda cut: rng.random() < 0.7,
        "draws late": lambda cut: cut.id < "cut-00100" or random.random() < 0.7,
        "differs": lambda cut: cut.id != f"cut-0020{rank}",
        "raises": lambda cut: 1 / (cut.id != "cut-00200"),
    }


def outcome(source, rank):
    try:
        sampler = StableBucketingSampler(source, max_duration=50, world_size=2, rank=rank)
        batches = [[[cut.id, cut.supervisions[0].text] for cut in batch] for batch in sampler]
        return [batches, json.dumps(sampler.state_dict())]
    except (ValueError, ZeroDivisionError) as error:
        return str(error)


def share_parsing(rank, folder, manifest):
    sharing._BLOCK_BYTES, sharing._ROUND = 4000, 8
    cuts = CutSet.from_jsonl_lazy(manifest)
    found = {name: outcome(cuts.filter(keep), rank) for name, keep in filters(rank).items()}
    found["plain"] = outcome(twice(cuts, folder / "asked"), rank)

    def stalling(cut):
        """Whoever first meets this cut is stuck until the other rank has built its sampler."""
        store = dist.distributed_c10d._get_default_store()
        if cut.id == "cut-00200" and store.add("met", 1) == 1:
            store.wait(["built"])
        return True

    sharing._PATIENCE = 0.2
    sampler = StableBucketingSampler(cuts.filter(stalling), max_duration=50)
    dist.distributed_c10d._get_default_store().set("built", "yes")
    found["stalled"] = sampler.num_cuts
    if rank == 0:
        sharing._PATIENCE = 600
        found["on one rank"] = StableBucketingSampler(cuts, max_duration=50).num_cuts
    return found


def run_rank(rank, folder, manifest):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    cuts, found = make_cuts(speech(100)), share_parsing(rank, folder, manifest)
    for name, count, settings in [
        ("same", 100, {}),
        ("drawn seed", 100, {"seed": "trng"}),
        ("other cuts", 100 - rank, {}),
        ("other seed", 100, {"seed": rank}),
        ("longer stream", 100 - 40 * rank, {"streaming": True, "buffer_size": 30}),
    ]:
        sampler = StableBucketingSampler(cuts.subset(first=count), max_duration=50, **settings)
        try:
            found[name] = ids(sampler)
        except ValueError as error:
            found[name] = str(error)
        dist.barrier()
    if rank == 0:
        rank_check._PATIENCE = 0.1
        found["alone"] = ids(StableBucketingSampler(cuts, max_duration=50))
        Subclass(cuts.subset(first=30))  # as for validation on one rank
    sampler = Subclass(cuts.subset(first=100 - rank))
    dist.barrier()
    rank_check._PATIENCE = 10
    with pytest.raises(ValueError, match="ranks see different") as refusal:
        ids(sampler)
    found["subclass"] = str(refusal.value)
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def group(tmp_path_factory, manifest):
    """The folder of two ranks in a process group, and what each of them found."""
    folder, context = tmp_path_factory.mktemp("group"), multiprocessing.get_context("spawn")
    processes = [context.Process(target=run_rank, args=(r, folder, manifest)) for r in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_a_group_parses_most_lines_once_and_plans_as_ranks_alone(group, cuts, tmp_path):
    folder, ranks = group
    assert 600 < len((folder / "asked").read_text().split()) < 640
    for rank, found in enumerate(ranks):
        assert found["plain"] == outcome(twice(cuts, tmp_path / "asked"), rank)


@pytest.mark.parametrize("name", [name for name in filters(0) if name != "differs"])
def test_any_filter_gives_in_a_group_what_it_gives_alone(group, cuts, name):
    for rank, found in enumerate(group[1]):
        assert found[name] == outcome(cuts.filter(filters(rank)[name]), rank)


def test_parsing_outlasts_a_rank_that_is_stuck_or_absent(group):
    zero, one = group[1]
    assert zero["stalled"] == one["stalled"] == zero["on one rank"] == 300


def test_in_a_process_group_ranks_that_differ_say_so(group):
    zero, one = group[1]
    for name in ("same", "drawn seed"):
        assert len(zero[name]) == len(one[name])
        assert sorted(flat(zero[name] + one[name])) == list(make_cuts(speech(100)).ids)
    for found in (zero, one):
        assert "rank 1 has 99 cuts" in found["other cuts"]
        assert "ranks see different" in found["other seed"]
        assert "ranks see different" in found["differs"]
        assert "rank 1 has 99 cuts" in found["subclass"]
    assert any("ranks see different" in found["longer stream"] for found in (zero, one))
    assert zero["alone"] == zero["same"]
