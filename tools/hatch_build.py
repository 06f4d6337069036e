"""Builds the wheel: the top-level files move into the package, and their imports are qualified."""

import re
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class MoveTopLevelFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
        if version == "editable":
            raise ValueError("install without -e; to edit the code, run train.py in the clone")
        self.build_directory = tempfile.TemporaryDirectory()
        root = Path(self.root)
        names = "pcpn|patches|models|losses|data|train|eval"
        top_level = [root / f"{name}.py" for name in names.split("|")]
        for index, path in enumerate([*top_level, *root.glob("pcpn_mae/**/*.py")]):
            source = path.read_text("utf-8")
            source = re.sub(rf"(?m)^( *from )({names})(?= import)", r"\1pcpn_mae.\2", source)
            source = re.sub(rf"(?m)^import ({names})$", r"from pcpn_mae import \1", source)
            copy = Path(self.build_directory.name, f"{index}.py")
            copy.write_text(source, "utf-8")
            target = path.relative_to(root).as_posix().removeprefix("pcpn_mae/")
            build_data["force_include"][str(copy)] = f"pcpn_mae/{target}"
