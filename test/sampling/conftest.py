from functools import partial

import pytest
from lhotse import CutSet

from icefall_stability import BatchShuffleSampler, StableBucketingSampler

from .corpus import make_cuts, speech


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    path = tmp_path_factory.mktemp("a corpus") / "cuts.jsonl.gz"
    make_cuts(speech(300)).to_file(path)
    return path


@pytest.fixture
def cuts(manifest):
    return CutSet.from_jsonl_lazy(manifest)


@pytest.fixture(params=["bucketing", "batch_shuffle"])
def build(request):
    """Either sampler, set so that it skips nothing."""
    if request.param == "bucketing":
        return partial(StableBucketingSampler, max_duration=100, shuffle=True)
    return partial(BatchShuffleSampler, batch_size=8, method="batch_shuffle", sortagrad=False)


@pytest.fixture(params=["indexed", "streamed"])
def make(request, build):
    """Either sampler, reading its source in either way."""
    return partial(build, streaming=request.param == "streamed", buffer_size=120)
