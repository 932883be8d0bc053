"""Each kind of CutSet is read as seldom as is safe, and broken ones are explained."""

import codecs
import gzip
import json
import random
import resource
import signal
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from lhotse import CutSet, MonoCut, RecordingSet, load_manifest_lazy
from lhotse.supervision import AlignmentItem
from lhotse.testing.dummies import dummy_cut, dummy_multi_cut
from lhotse.utils import fastcopy

from icefall_stability import StableBucketingSampler

from .corpus import flat, ids, lazy, make_cuts, speech

pytestmark = pytest.mark.filterwarnings("ignore:A lambda was passed")

NOISE = make_cuts([20] * 30, "noise")


def sample(cuts, **settings):
    return StableBucketingSampler(cuts, max_duration=100, shuffle=True, **settings)


def epochs(sampler, count=2):
    for epoch in range(count):
        sampler.set_epoch(epoch)
        yield [cut for batch in sampler for cut in batch]


def content(batches):
    """What a batch holds, apart from the random IDs that mixing draws."""
    return [
        [
            (cut.supervisions[0].id, cut.duration, [t.snr for t in getattr(cut, "tracks", [])])
            for cut in batch
        ]
        for batch in batches
    ]


CHAINS = {
    "file": (lambda cuts: cuts, 1),
    "sum of speeds": (lambda cuts: cuts + cuts.perturb_speed(0.9), 1),
    "shuffled": (lambda cuts: cuts.shuffle(buffer_size=50), 1),
    "twice": (lambda cuts: cuts.repeat(2), 1),
    "muxed": (lambda cuts: CutSet.mux(cuts, NOISE, weights=[9, 1]), 1),
    "muxed, stopping early": (lambda cuts: CutSet.mux(cuts, NOISE.repeat(), stop_early=True), 2),
    "mixed": (lambda cuts: cuts.mix(NOISE, snr=(5, 20), mix_prob=0.5), 2),
    "mapped": (lambda cuts: cuts.map(lambda c: c.truncate(duration=random.uniform(1, 9))), 2),
    "filtered at random": (lambda cuts: cuts.filter(lambda c: random.random() < 0.8), 2),
}


@pytest.mark.skipif(not hasattr(CutSet, "has_constant_time_access"), reason="needs lhotse 2")
def test_a_manifest_with_lhotses_index_is_planned_as_one_without(tmp_path):
    make_cuts([1 + n % 17 for n in range(300)]).to_file(tmp_path / "cuts.jsonl")

    def batches(indexed):
        parts = [CutSet.from_file(tmp_path / "cuts.jsonl", indexed=indexed) for _ in range(2)]
        cuts = (parts[0] + parts[1].perturb_speed(0.9)).filter(lambda cut: cut.duration > 2)
        return [list(batch.ids) for batch in sample(cuts, buffer_size=30)]

    assert batches(indexed=True) == batches(indexed=False)


@pytest.mark.parametrize("name", CHAINS)
def test_a_source_is_read_again_only_if_it_can_change(cuts, name):
    chain, passes = CHAINS[name]
    reads = Counter()
    sampler = sample(chain(cuts.filter(lambda cut: not reads.update([cut.id]))))
    once = reads["cut-00000"]
    list(sampler)  # as the start-up scan does
    first, second = epochs(sampler)
    assert reads["cut-00000"] == passes * once
    if name in ("mixed", "mapped", "filtered at random"):
        assert sorted(content([first])[0], key=str) != sorted(content([second])[0], key=str)
    else:
        assert sorted(cut.id for cut in second) == sorted(chain(cuts).ids)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["shuffled", "muxed, stopping early", "mixed", "mapped"])
def test_random_sources_resume_exactly(cuts, name, streaming, caplog):
    one, two = (sample(CHAINS[name][0](cuts), streaming=streaming, buffer_size=90) for _ in "12")
    one.set_epoch(3)
    whole = content(one)
    list(islice(one, 14))
    two.load_state_dict(one.state_dict())
    assert content(two) == whole[14:]
    assert not caplog.text


def test_a_source_with_its_own_generator_resumes_approximately(cuts, caplog):
    rng = random.Random(0)
    source = cuts.map(lambda cut: fastcopy(cut, duration=cut.duration - rng.random()))
    one, two = sample(source), sample(source)
    seen = len(flat(ids(islice(one, 10))))
    two.load_state_dict(one.state_dict())
    assert 0 <= len(flat(ids(two))) - (300 - seen) < 20
    assert "approximate" in caplog.text


@pytest.mark.parametrize("chain", ["file", "shuffled"])
def test_cuts_come_back_from_the_spool_as_lhotse_reads_them(tmp_path, chain):
    plain, aligned, fast, padded, bare, custom = make_cuts(speech(6))
    aligned.supervisions[0].alignment = {"word": [AlignmentItem("naïve", 0.0, 0.5)]}
    custom.target = custom.supervisions[0].target = plain.recording
    kinds = [plain, aligned, fast.perturb_speed(1.1), padded.pad(20), custom, dummy_multi_cut(0)]
    kinds += [dummy_cut(1), MonoCut(bare.id, 0, 1.0, 0)]
    cuts = lazy(CutSet(kinds), tmp_path / "cuts.jsonl")
    back = {cut.id: cut for cut in next(epochs(sample(CHAINS[chain][0](cuts))))}
    for cut in cuts:
        cut.dataloading_info = back[cut.id].dataloading_info
        assert type(back[cut.id]) is type(cut) and vars(back[cut.id]) == vars(cut)


EDITS = {
    "duration": lambda cut: setattr(cut, "duration", 1.5),
    "text": lambda cut: setattr(cut.supervisions[0], "text", "edited"),
    "new field": lambda cut: setattr(cut.supervisions[0], "tokens", [1, 2]),
    "inside a field": lambda cut: cut.custom["tags"]["seen"].append(2),
    "array": lambda cut: cut.custom.update(tags=np.arange(3)),
    "path": lambda cut: setattr(cut.recording.sources[0], "source", "elsewhere.flac"),
    "list": lambda cut: cut.supervisions.clear(),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_filter_that_edits_a_cut_has_its_effect(tmp_path, name):
    def keep(cut):
        if cut.id.endswith("7"):
            EDITS[name](cut)
        return not cut.id.endswith("3")

    tagged = CutSet([fastcopy(c, custom={"tags": {"seen": [1]}}) for c in make_cuts(speech(20))])
    source = lazy(tagged, tmp_path / "cuts.jsonl").filter(keep)
    for epoch in epochs(sample(source)):
        for cut in epoch:
            cut.dataloading_info = None
        assert sorted(map(repr, epoch)) == sorted(map(repr, source))


def test_the_spool_holds_only_the_lines_that_pass(cuts, manifest):
    half = len(gzip.decompress(manifest.read_bytes())) // 2
    evens = cuts.filter(lambda cut: cut.id[-1] in "02468")
    assert sample(evens, spool_bytes=1.1 * half, streaming=False).num_cuts == 150


def test_an_endless_source_is_read_a_window_ahead(cuts):
    reads = []
    sampler = sample(cuts.repeat().filter(lambda cut: not reads.append(1)), buffer_size=150)
    handed = 0
    for batch in islice(sampler, 150):
        assert len(reads) - handed <= 151
        assert len(batch) * max(cut.duration for cut in batch) >= 50
        handed += len(batch)
    again = sample(cuts.repeat(), buffer_size=150)
    again.load_state_dict(sampler.state_dict())
    assert ids(islice(again, 20)) == ids(next(sampler) for _ in range(20))


def test_a_small_endless_corpus_does_not_fill_batches_with_copies(cuts):
    for batch in islice(sample(cuts.repeat(preserve_id=True)), 100):
        assert max(Counter(batch.ids).values()) <= 3


def test_an_iterator_is_read_once_and_then_reported_as_used_up(cuts):
    sampler = sample(iter(cuts))
    iter(sampler)
    assert len(flat(ids(sampler))) == 300
    with pytest.raises(ValueError, match="used up"):
        list(sampler)


def test_shar_is_streamed_with_its_audio(tmp_path):
    cuts = CutSet(
        [dummy_cut(n, with_data=True).drop_features().with_id(f"c{n}") for n in range(24)]
    )
    cuts = CutSet([fastcopy(cut, custom=None) for cut in cuts])
    cuts.to_shar(tmp_path, fields={"recording": "wav"}, shard_size=4)

    def make():
        shar = CutSet.from_shar(in_dir=tmp_path, shuffle_shards=True, seed=3)
        return StableBucketingSampler(shar, max_duration=2, shuffle=True, buffer_size=12)

    one, two = make(), make()
    one.set_epoch(2)
    whole = ids(one)
    assert sorted(flat(whole)) == sorted(cuts.ids) and one.num_cuts is None
    assert all(batch[0].load_audio().shape == (1, 16000) for batch in islice(one, 5))
    two.load_state_dict(one.state_dict())
    assert ids(two) == whole[5:]


@pytest.mark.parametrize("budget", [1000, 100_000])
def test_a_source_over_the_budget_is_streamed(cuts, budget, caplog):
    assert sorted(flat(ids(sample(cuts, spool_bytes=budget)))) == list(cuts.ids)
    assert "planned in windows" in caplog.text and "spool_bytes" in caplog.text
    with pytest.raises(ValueError, match="spool_bytes"):
        sample(cuts, spool_bytes=budget, streaming=False)


def test_cuts_that_carry_data_are_not_spooled(cuts, caplog):
    assert sample(cuts.map(lambda _: dummy_cut(0, with_data=True))).num_cuts is None
    assert "carry their audio" in caplog.text


def test_an_endless_source_cannot_be_indexed(cuts):
    with pytest.raises(ValueError, match="repeats for ever"):
        sample(cuts.repeat(), streaming=False)


def test_a_full_spool_disk_is_named_and_leaves_no_file(cuts, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(ValueError, match="spool in .*new.*spool_dir=.*streaming=True"):
            sample(cuts, spool_dir=tmp_path / "new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list((tmp_path / "new").iterdir())


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
@pytest.mark.parametrize("end", [b"\r\n \r\n", b"\r"])
def test_a_bom_and_any_line_ends_read_as_a_clean_file(cuts, manifest, tmp_path, make, suffix, end):
    text = gzip.decompress(manifest.read_bytes())
    text = codecs.BOM_UTF8 + text.replace(b"\n", end) + b"\n"
    path = tmp_path / f"as saved{suffix}"
    path.write_bytes(gzip.compress(text) if suffix.endswith("gz") else text)
    assert ids(make(CutSet.from_jsonl_lazy(path).filter(lambda _: True))) == ids(make(cuts))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.jsonl.gz", lambda text: gzip.compress(text)[:-2000], "a.jsonl.gz is truncated"),
        ("a.jsonl", lambda text: text[:-50], "a.jsonl, line 300 is not valid JSON"),
        ("a.jsonl", lambda text: text.decode().encode("utf-16"), "UTF-16"),
        ("a.jsonl", lambda text: text + b'{"id": "x", "type": "MonoCut"}', "line 301 .id 'x'"),
        ("a.jsonl.gz", lambda text: text, "Cannot read the manifest .*a.jsonl.gz"),
        ("a.jsonl", lambda text: b"", "manifest is empty"),
    ],
)
def test_a_broken_manifest_fails_at_start_up(manifest, tmp_path, name, damage, message):
    (tmp_path / name).write_bytes(damage(gzip.decompress(manifest.read_bytes())))
    with pytest.raises(ValueError, match=message):
        sample(CutSet.from_jsonl_lazy(tmp_path / name))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("field", ["duration", "start"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), None, "3.5"])
def test_a_bad_time_names_its_cut(tmp_path, streaming, field, value):
    cuts, path = make_cuts(speech(20)), tmp_path / "cuts.jsonl"
    padded = cuts.pad(duration=20, preserve_id=True).to_eager()
    lines = [cut.to_dict() for cut in cuts]
    lines[7][field] = value
    path.write_text("\n".join(map(json.dumps, lines)))
    for cut in (cuts[7], padded[7].tracks[0].cut):
        setattr(cut, field, value)
    for source in (cuts, padded, CutSet.from_jsonl_lazy(path)):
        with pytest.raises(ValueError, match=f"'cut-00007' has the {field} .*finite number"):
            list(sample(source, streaming=streaming))


def test_a_duration_that_a_filter_trips_over_or_lets_through_is_named(tmp_path):
    cuts = make_cuts(speech(20))
    for cuts[7].duration in ("3.5", -1.0):
        with pytest.raises(ValueError, match="'cut-00007' has the duration"):
            sample(lazy(cuts, tmp_path / "cuts.jsonl").filter(lambda cut: cut.duration < 20))


def test_what_is_not_a_corpus_is_explained(cuts, manifest, tmp_path, make):
    (tmp_path / "empty.jsonl").touch()
    recordings = RecordingSet.from_recordings(cut.recording for cut in cuts)
    for source, message in [
        (load_manifest_lazy(tmp_path / "empty.jsonl"), "empty manifest"),
        (CutSet([]), "no cuts"),
        (manifest, "Expected a CutSet"),
        (recordings, "got a Recording"),
    ]:
        with pytest.raises(ValueError, match=message):
            list(make(source))
    with pytest.raises(ValueError, match="filter rejects all"):
        list(make(cuts).filter(lambda cut: False))
