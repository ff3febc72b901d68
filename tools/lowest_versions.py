"""Prints constraints for pip that hold each dependency at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [wanted for name, extra in project["optional-dependencies"].items() if name != "dev" for wanted in extra]
for requirement in project["dependencies"] + extras:
    name, lowest = re.match(r"([\w-]+).*?>=([\d.]+)", requirement).groups()
    print(f"{name}=={lowest}")
print("kombu==5.3.0")  # It is as old as that Celery. The newest one refuses the oldest redis.
