"""A run that format 1 wrote on two nodes: a rank was killed, and after the restart it was stopped at step 13.

Never edit or regenerate it: it stands for the runs that users have. Its links to the project are left out.
"""

import shutil
import sys

from support import REPO

PROJECT = REPO / "tests/released/format-1"


def copy_to(folder):
    """As if the project had been in `folder` all along, with this Python. Returns the run's directory."""
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True)
    for file in (folder / "run/job.json", folder / "run/job.sbatch"):
        file.write_text(file.read_text().replace("/srv/project", str(folder)).replace("/srv/env", sys.prefix))
    return folder / "run"
