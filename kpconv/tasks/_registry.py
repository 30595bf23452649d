"""The task that the settings name."""

from kpconv.config import Config
from kpconv.tasks._classification import Classification
from kpconv.tasks._cloud_segmentation import CloudSegmentation
from kpconv.tasks._part_segmentation import PartSegmentation
from kpconv.tasks._slam_segmentation import SlamSegmentation
from kpconv.tasks._task import Task

_TASKS = {
    "cloud_segmentation": CloudSegmentation,
    "slam_segmentation": SlamSegmentation,
    "part_segmentation": PartSegmentation,
    "classification": Classification,
}


def task_for(config: Config) -> Task:
    return _TASKS[config.task](config)
