import pytest

from .helpers import SMALL, write_corpus, write_noise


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


@pytest.fixture(scope="session")
def trained(work_dir):
    """The work dir's own exp dir."""
    from icefall_stability.recipe.train import train

    train(work_dir, **SMALL, num_epochs=6, base_lr=0.02, valid_interval=8, save_every_n=9)
    return work_dir / "exp"


@pytest.fixture(scope="session")
def exported(work_dir, trained, tmp_path_factory):
    from icefall_stability.recipe.export import export

    path = tmp_path_factory.mktemp("exported") / "my model.pt"
    export(work_dir, path)
    return path
