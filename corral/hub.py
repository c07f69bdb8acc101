"""A run as a model repository on the Hugging Face Hub."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData

from trainer_service.config.loading import load_configuration
from trainer_service.config.run import RunSettings
from trainer_service.core.errors import CorralError
from trainer_service.learner.mlagents.runs import BACKUP
from trainer_service.learner.run_folder import RunFolder

# Not the players' logs, the learner's address, the replay buffers or anything that was put there.
_PUBLISHED = (
    "*.onnx",
    "configuration.yaml",
    "result.json",
    "stats.csv",
    "run_logs/timers.json",
    "run_logs/training_status.json",
    "*/*-*.onnx",
    "*/*-*.safetensors",
    "*/checkpoint.pt",
    "*/events.out.tfevents.*",
)
_CARD = """\
---
{metadata}
---

# **{trainer}** Agent playing **{behavior}**

A policy for the [Unity ML-Agents](https://github.com/Unity-Technologies/ml-agents) behavior
`{behavior}`, trained with corral. Give its `.onnx` file to an agent's Behavior Parameters.
For one of Unity's own example scenes, <https://huggingface.co/unity> plays it in a browser: choose
`{repo_id}` there.

To judge it or to train it further, download it into `results/{name}`:

```bash
corral evaluate results/{name} --env YOUR_BUILD
corral train results/{name}/configuration.yaml --env YOUR_BUILD --run-id {name} --resume
```
"""


def publish(run: Path, repo_id: str, message: str, *, private: bool) -> str:
    """Upload a run as one commit, changing nothing in its folder, and return its address.

    Args:
        run: Its folder.
        repo_id: Where to. It is made if need be.
        message: The commit's.
        private: For a new repository.

    Raises:
        CorralError: The folder is not a run that has a model, or the Hub refuses.
    """
    folder = RunFolder.at(run)
    behaviors = [path.stem for path in sorted(run.glob("*.onnx")) if (run / path.stem).is_dir()]
    if not (behaviors and folder.configuration.exists()):
        raise CorralError(f"{run} is not a run that has a model. Name one such as results/ppo.")
    settings = load_configuration(folder.configuration).settings
    # Leaderboards go by the first that the file lists. It may list others that never appeared.
    behavior = next((name for name in settings.behaviors if name in behaviors), behaviors[0])
    made = {
        "README.md": _card(settings, behavior, repo_id),
        "config.json": settings.model_dump_json(),
    }
    try:
        files = [CommitOperationAdd(name, text.encode()) for name, text in made.items()]
        files += [
            CommitOperationAdd(path.relative_to(run).as_posix(), path) for path in _files(run)
        ]
        hub = HfApi()
        url = hub.create_repo(repo_id, private=private, exist_ok=True)
        hub.create_commit(url.repo_id, files, commit_message=message)
    except Exception as error:  # Its releases raise the errors of different HTTP libraries.
        raise CorralError(f"Cannot push to {repo_id}: {error}") from None
    return str(url)


def _files(run: Path) -> Iterator[Path]:
    for pattern in _PUBLISHED:
        for path in sorted(run.glob(pattern)):
            if not (path.is_symlink() or path.parent.name.startswith(BACKUP)):
                yield path


def _card(settings: RunSettings, behavior: str, repo_id: str) -> str:
    tags = [
        behavior,
        "deep-reinforcement-learning",
        "reinforcement-learning",
        f"ML-Agents-{behavior}",
    ]
    name = repo_id.rpartition("/")[2]
    return _CARD.format(
        metadata=ModelCardData(library_name="ml-agents", tags=tags).to_yaml(),
        trainer=settings.for_behavior(behavior).trainer_type,
        behavior=behavior,
        repo_id=repo_id,
        name=name,
    )
