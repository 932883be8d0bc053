import pytest

from .helpers import write_corpus, write_noise


@pytest.fixture
def corpus_dir(tmp_path):
    return write_corpus(tmp_path / "my corpus")


@pytest.fixture(scope="session")
def work_dir(tmp_path_factory):
    """Prepared once, with noise. Tests train in an exp dir of their own."""
    from icefall_stability.recipe.prepare import prepare

    root = tmp_path_factory.mktemp("prepared")
    corpus = write_corpus(root / "corpus", train=48)
    prepare(root / "work", corpus, speed_perturb=False, musan_dir=write_noise(root / "musan"))
    return root / "work"
