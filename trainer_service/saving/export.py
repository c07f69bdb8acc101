"""Making a checkpoint's ONNX model, which says where it is from and how well it plays."""

from trainer_service.core.unity_package import InferenceEngine
from trainer_service.policy.export.model_info import ModelInfo
from trainer_service.policy.export.unity import export_onnx
from trainer_service.restore.tensors import policy_of
from trainer_service.runs.checkpoint import Checkpoint


def export_checkpoint(
    checkpoint: Checkpoint,
    engine: InferenceEngine | None = None,
    *,
    mean_actions: bool | None = None,
) -> bytes:
    """Make an ONNX model, by default with the engine and the `mean_actions` of its training."""
    metadata = checkpoint.metadata
    if mean_actions is None:
        mean_actions = metadata.has_mean_actions
    info = ModelInfo(
        run=metadata.run_name or None,
        run_uuid=metadata.run_uuid or None,
        step=metadata.step,
        lessons=metadata.curriculum.in_force(),
        simulation=dict(metadata.simulation),
        limits=metadata.settings.get("limits") or None,
        weights=dict(metadata.curriculum.weights) or None,
        has_mean_actions=mean_actions or None,
    )
    if score := metadata.score:
        is_rating = metadata.self_play is not None
        info = info.with_score(score, is_own=metadata.rank is not None, is_rating=is_rating)
    return export_onnx(policy_of(checkpoint), engine, info)
