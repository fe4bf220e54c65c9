import tarfile

import pytest

from test.helpers import ROOT


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Gives the folder that a release wrote for one case. `write.py` made the archives."""
    root = tmp_path_factory.mktemp("releases")

    def folder(release, kind, name):
        if not (root / str(release)).exists():
            with tarfile.open(ROOT / f"test/fixtures/release_{release}.tar.xz") as archive:
                archive.extractall(root / str(release), filter="data")
        return root / str(release) / kind / name

    return folder
