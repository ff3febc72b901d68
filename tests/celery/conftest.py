import importlib.util
import shutil
from pathlib import Path

import pytest

NO_BROKER = "redis://127.0.0.1:1"


@pytest.fixture(autouse=True)
def _needs_celery(require):
    require(not importlib.util.find_spec("celery") and "Celery is not installed")


@pytest.fixture
def shop(project):
    """The project, with the Celery application `shop`. Nothing listens where it takes its broker to be."""
    shutil.copytree(Path(__file__).with_name("shop"), project.folder / "shop")
    project.write("events", "")
    project.env |= {"SHOP_BROKER": NO_BROKER, "C_FORCE_ROOT": "1"}
    return project
