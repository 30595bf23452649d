import pytest

from kpconv import Config
from kpconv.config import Shapes, settings_that_shape
from kpconv.errors import SettingsError
from kpconv.model.settings_file import read_settings, write_settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cel_size": 1}, "no setting 'cel_size'. The nearest is 'cell_size'"),
        ({"cell_size": -1}, "cell_size cannot be -1"),
        ({"minutes": float("nan")}, "minutes cannot be nan"),
        ({"architecture": "simple,resnet"}, "architecture cannot be 'resnet'"),
        ({"classes": list("abc"), "class_weights": [1, 2]}, "2 values for 3 classes"),
        ({"classes": {"a": [1, 2], "b": [2]}}, "code 2 is in more than one class"),
        ({"classes": list(range(1001))}, "the limit is 1000"),
        ({"neighbor_limits": [9, 9]}, "the architecture has 5 levels"),
        ({"task": "classification", "crop_shape": "sphere"}, "crop_shape=whole"),
    ],
)
def test_a_wrong_setting_is_explained(settings, message):
    with pytest.raises(SettingsError, match=message):
        Config(**settings)


def test_settings_survive_their_file(tmp_path):
    config = Config(classes={"no": [3, 1], "é: [x]": 2}, features="one,color", minutes="1e-3")
    write_settings(tmp_path / "settings.yaml", config)
    assert Config(**read_settings(tmp_path / "settings.yaml")).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version: 99", "format version 99"),
        ("width: 8\nwidth: 16", "'width' is given twice"),
        ("- width", "name: value"),
        ("width: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_wrong_settings_file_is_explained(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_settings(tmp_path / "settings.yaml")


def test_every_setting_says_what_it_shapes():
    assert settings_that_shape(~Shapes(0)) == set(Config.model_fields)
    assert {"cell_size", "features", "unit"} <= settings_that_shape(Shapes.READING | Shapes.CELLS)
