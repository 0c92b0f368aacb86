"""Write requirements.txt: every package of the image, at the version that pip would choose today."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
REQUIREMENTS = ROOT / "requirements.txt"


def pins() -> list[str]:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report=-", ROOT]
    chosen = (package["metadata"] for package in json.loads(subprocess.check_output(command))["install"])
    return sorted(
        f"{package['name'].lower()}=={package['version']}" for package in chosen if package["name"] != "gpulease"
    )


if __name__ == "__main__":
    header = "# The image's dependencies, direct and indirect. `make requirements` writes this file."
    REQUIREMENTS.write_text("\n".join([header, *pins(), ""]))
