import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, load_data, make_shape, write_shapes

from pcpn_mae.datasets import cache
from pcpn_mae.preprocessing import Sample


def load_points(root):
    return np.stack([sample.points for sample in load_data(root).train])


def test_entry_is_reused_until_it_is_corrupt_or_a_file_changes(monkeypatch):
    expected, files = load_points(write_shapes("set", 2)), sorted(Path("set").rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr("pcpn_mae.datasets.directories.read_scan", None)
        assert np.array_equal(load_points("set"), expected)
    [entry] = Path("cache/pcpn-mae").iterdir()
    valid = entry.read_bytes()
    for corrupt in (valid[:999], valid[:3000] + bytes(4000) + valid[7000:], bytes(len(valid))):
        entry.write_bytes(corrupt)
        assert np.array_equal(load_points("set"), expected) and entry.read_bytes() != corrupt
    for i in range(2):
        np.save(f"set/rod/{i}.npy", make_shape("ball", seed=i))  # of the same file size
    assert not np.array_equal(load_points("set"), expected)
    assert sorted(Path("set").rglob("*")) == files  # so the directory may be read-only


def test_only_an_edit_to_preprocessing_code_invalidates_an_entry():
    shutil.copytree(ROOT / "pcpn_mae", "pcpn_mae", ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, path.name)
    Path("pcpn_mae/preprocessing/subpackage").mkdir()
    script = """
import sys, numpy as np
from pathlib import Path
from pcpn_mae.datasets import cache
for name in sys.argv[1:]:
    def build():
        print(name)
        return [cache.Sample.from_points(np.ones((9, 3)))]
    with open(name, "a") as file:
        file.write("# edited\\n")
    cache.load_cached("key", "version", [Path("eval.py")], build)
"""
    unrelated = ["models.py", "train.py", "losses.py", "pcpn_mae/lda.py"]
    related = ["preprocessing/objects.py", "preprocessing/subpackage/new.py", "io/ply.py"]
    related = [f"pcpn_mae/{name}" for name in related]
    output = subprocess.check_output([sys.executable, "-c", script, "first", *unrelated, *related])
    assert output.decode().split() == ["first", *related]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_stale_entry_is_unmapped_before_it_is_replaced():
    def build():
        assert str(Path("cache").absolute()) not in Path("/proc/self/maps").read_text()
        return [Sample.from_points(np.ones((9999, 3)))]

    Path("source").touch()
    for version in ("old", "new"):
        cache.load_cached("key", version, [Path("source")], build)
