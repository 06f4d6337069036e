"""The examples in the docs, run as written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, load_run_weights, make_shape

METHOD_FILES = ["pcpn.py", "patches.py", "models.py", "losses.py", "data.py"]


def read_code_blocks(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    return blocks


def copy_from_clone(names):
    for name in names:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, name)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(page):
    code = "\n".join(read_code_blocks(page, "python"))
    for name in re.findall(r'"(path/to/[^"]+\.xyz)"', code):  # the only files that a user supplies
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(name, make_shape("rod"))
    exec(code, {})


def test_the_method_files_work_when_copied():
    copy_from_clone([*METHOD_FILES, "weights"])
    blocks = [x for x in read_code_blocks("docs/extending.md", "python") if not x.startswith("#")]
    checks = "import sys; assert tokens.shape == (2, 64, 192) and 'pcpn_mae' not in sys.modules"
    subprocess.run([sys.executable, "-c", "\n".join([*blocks, checks])], check=True)


def test_a_new_objective_and_a_new_tokenizer_are_one_edit_each():
    copy_from_clone([*METHOD_FILES, "train.py", "eval.py", "pcpn_mae"])
    edits = [x for x in read_code_blocks("docs/extending.md", "python") if x.startswith("#")]
    for edit, commands in zip(edits, read_code_blocks("docs/extending.md", "sh"), strict=True):
        with open(edit.split()[1], "a", encoding="utf-8") as file:
            file.write(edit)  # a later definition replaces an earlier one
        for command in commands.splitlines():
            subprocess.run([sys.executable, *shlex.split(command)[1:]], check=True)
    assert load_run_weights("runs/centroid")["head.weight"].shape == (3, 192)
    assert "backbone.tokenizer.mlp.0.weight" in load_run_weights("runs/tokens")
