"""What differs between the four tasks. The trainer and the tester share it."""

from kpconv.config import Config
from kpconv.tasks.scenes import CloudSegmentation, SlamSegmentation
from kpconv.tasks.shapes import Classification, PartSegmentation
from kpconv.tasks.task import Task

_TASKS = {
    "cloud_segmentation": CloudSegmentation,
    "slam_segmentation": SlamSegmentation,
    "part_segmentation": PartSegmentation,
    "classification": Classification,
}


def task_for(config: Config) -> Task:
    return _TASKS[config.task](config)
