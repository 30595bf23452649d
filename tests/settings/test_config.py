import numpy as np
import pytest
import yaml
from helpers import ROOT

from kpconv import (
    Cloud,
    Config,
)
from kpconv.errors import SettingsError
from kpconv.model.settings_file import read_settings, write_settings
from kpconv.settings.base import Shapes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cel_size": 1}, "no setting 'cel_size'. The nearest is 'cell_size'"),
        ({"augment_scale": 1.1}, "augment_scale needs two numbers"),
        ({"classes": [{"ground": 2}]}, "with no dash"),
        ({"classes": {"tree": "x"}}, "The class 'tree' needs whole numbers"),
        ({"cell_size": -1}, "cell_size cannot be -1"),
        ({"minutes": float("nan")}, "minutes cannot be nan"),
        ({"architecture": "simple,resnet"}, "architecture cannot be 'resnet'"),
        ({"classes": list("abc"), "class_weights": [1, 2]}, "2 values for 3 classes"),
        ({"classes": {"a": [1, 2], "b": [2]}}, "code 2 is in more than one class"),
        ({"classes": list(range(1001))}, "the limit is 1000"),
        ({"neighbor_limits": [9, 9]}, "the architecture has 5 levels"),
        ({"network": "mine"}, "network cannot be 'mine'.*--import"),
        ({"heads": {"preds": 1}}, "head cannot be named 'preds'"),
        ({"heads": {"offset": 3}, "outputs": 2}, "Give one of the two"),
        ({"vector_fields": "flow", "up": "y"}, "would not be turned upright"),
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


@pytest.mark.parametrize("version", ["version_1_first", "version_2", "version_3"])
def test_a_runs_own_file_is_taken_as_it_is(version):
    file = ROOT / "tests/stored" / version / "run/settings.yaml"
    content = yaml.safe_load(file.read_text())
    assert Config(**content) == Config(**read_settings(file))
    with pytest.raises(SettingsError, match="format version 99"):
        Config(**content | {"format_version": 99})
    with pytest.raises(SettingsError, match="--set network=pointnet2"):
        Config(**content | {"network": "pointnet2"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format_version: 99", "format version 99"),
        ("width: 8\nwidth: 16", 'duplicate key "width"'),
        ("- width", "name: value"),
        ("width: [8", "not valid YAML"),
    ],
)
def test_a_wrong_settings_file_is_explained(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_settings(tmp_path / "settings.yaml")


def test_every_setting_says_what_it_shapes():
    assert Config.that_shape(~Shapes(0)) == set(Config.model_fields)
    assert {"cell_size", "features", "unit"} <= Config.that_shape(Shapes.READING | Shapes.CELLS)


@pytest.mark.parametrize(
    "settings",
    [
        *({"cell_size": 1e-9}, {"width": 10**6}, {"accumulate": 10**9}),
        *({"neighbor_limits": [10**9] * 5}, {"width": 4096, "width_growth": 4}),
        {"train_data": [Cloud(np.zeros((999, 3)))]},
    ],
)
def test_a_setting_past_its_limit_is_refused_at_once(settings):
    with pytest.raises(SettingsError, match=next(iter(settings))) as refusal:
        Config(**settings)
    assert len(str(refusal.value)) < 250


def test_yaml_is_read_as_typed_and_an_edited_network_is_refused(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "classes: {no: [010], null: [08], 1.10: 3}\nmodulated: yes"
    )
    config = Config(**read_settings(path))
    assert config.classes == {"no": [10], "null": [8], "1.10": [3]} and config.modulated
    write_settings(path, config)
    assert Config(**read_settings(path)) == config
    path.write_text(path.read_text().replace(f"network: {config.network}", "network: kpconvx"))
    with pytest.raises(SettingsError, match="--set network=kpconvx"):
        read_settings(path)


def test_a_settings_file_runs_no_code_and_keeps_names_that_look_like_numbers(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "val_data: !!python/object/apply:os.getpid []\ntrain_data: [2024_05, 2024-05-01, 1.10]"
    )
    config = Config(**read_settings(path))
    assert (config.val_data, config.train_data) == ([], ["2024_05", "2024-05-01", "1.10"])


def test_a_blank_list_is_empty(tmp_path):
    (path := tmp_path / "a.yaml").write_text("val_data:\nheld_out: null\naugment_mirror: ~")
    config = Config(**read_settings(path))
    assert config.val_data == config.held_out == config.augment_mirror == []
