"""The installed package."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from conftest import ROOT
from hatchling.builders.wheel import WheelBuilder

USER_SCRIPT = """
import sys, data, numpy
path = list(sys.path)
import pcpn_mae.models, pcpn_mae.eval, pcpn_mae.train, models
assert "site" in pcpn_mae.__file__
model = pcpn_mae.load("tiny")
assert isinstance(model.backbone, pcpn_mae.models.Backbone)
clouds = numpy.random.default_rng(0).random((4, 99, 3))
assert model.embed(clouds).shape == (4, 384)
clouds[2:, :, 2] *= 9
model = pcpn_mae.fit_classifier(clouds, list("aabb"), init="tiny", points=64, steps=2)
assert [prediction.label for prediction in model.predict(clouds)] == list("aabb")
assert data.is_users and models.is_users and sys.path == path
"""


def test_the_wheel_works_beside_a_users_own_modules():
    [wheel] = WheelBuilder(str(ROOT)).build(directory="dist", versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    assert [x.name for x in Path("site").iterdir() if "dist-info" not in x.name] == ["pcpn_mae"]
    for path in (ROOT / "pcpn_mae").rglob("*.py"):
        assert ("site" / path.relative_to(ROOT)).exists()
    for path in ROOT.glob("*.py"):
        Path(path.name).write_text("is_users = True")
    environment = os.environ | {"PYTHONPATH": "site"}
    subprocess.run([sys.executable, "-c", USER_SCRIPT], env=environment, check=True)
