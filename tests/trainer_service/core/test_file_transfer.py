import pytest

from trainer_service.core.errors import CorralError
from trainer_service.core.output.file_transfer import FileChunk, chunk_folder, write_chunks


def test_a_folder_arrives_whole(tmp_path):
    files = {"empty": b"", "é [x]/large": bytes(range(256)) * 10_000}
    for name, content in files.items():
        (tmp_path / "from" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "from" / name).write_bytes(content)
    paths = write_chunks(chunk_folder(tmp_path / "from"), tmp_path / "to", models_only=False)
    assert {p.relative_to(tmp_path / "to").as_posix(): p.read_bytes() for p in paths} == files


@pytest.mark.parametrize(
    ("path", "models_only"),
    [
        *((path, False) for path in ("../out", "a/../../out", "/out", "", ".", "a\0b", "\x1b[2J")),
        *((path, True) for path in (".bashrc", "a/B.onnx")),
    ],
)
def test_a_sender_cannot_choose_where_to_write(tmp_path, path, models_only):
    with pytest.raises(CorralError, match="refused"):
        write_chunks(
            [FileChunk("B.onnx", b"1"), FileChunk(path, b"2")],
            tmp_path / "to",
            models_only=models_only,
        )
    assert list(tmp_path.rglob("*")) == [tmp_path / "to"]


def test_a_broken_download_leaves_the_old_model(tmp_path):
    def chunks():
        yield FileChunk("B.onnx", b"half")
        raise CorralError("gone")

    model = tmp_path / "B.onnx"
    model.write_bytes(b"old")
    with pytest.raises(CorralError, match="gone"):
        write_chunks(chunks(), tmp_path, models_only=True)
    assert (list(tmp_path.iterdir()), model.read_bytes()) == ([model], b"old")
