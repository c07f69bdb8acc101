import pytest

from trainer_service.config.loading import load_configuration


@pytest.fixture
def load(tmp_path):
    def load(text, flags=None, encoding="utf-8", **options):
        path = tmp_path / "config.yaml"
        path.write_bytes(text.encode(encoding))
        return load_configuration(path, flags, **options).settings

    return load
