"""Settings that train a variant of `Slider`."""

from dataclasses import replace

from tests.support.in_process import run_settings
from tests.support.slider_scene import EYE, Slider
from workers.scenes.catalog import SCENES


def slider_settings(
    monkeypatch, tmp_path, behavior=None, options=None, sensors=(EYE,), actions=None, **changes
):
    """Register a variant as a built-in scene, which only workers in this process can find."""
    spec = replace(Slider.spec, observations=sensors, actions=actions or Slider.spec.actions)
    monkeypatch.setitem(SCENES, "slider", type("Slider", (Slider,), {"spec": spec, **changes}))
    usual = {
        "hyperparameters": {"batch_size": 256, "buffer_size": 1024, "learning_rate": 0.003},
        "network_settings": {"hidden_units": 32, "vis_encode_type": "fully_connected"},
        "summary_freq": 5000,
    }
    env = {"env_path": "builtin:slider"}
    return run_settings(tmp_path, env, usual | (behavior or {}), options)
