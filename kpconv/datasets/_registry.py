"""The data set that the settings name."""

from kpconv.config import Config
from kpconv.datasets._dataset import Dataset
from kpconv.datasets._user_files import UserFiles


def dataset_for(config: Config) -> Dataset:
    return UserFiles()
