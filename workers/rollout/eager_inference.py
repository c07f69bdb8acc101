"""Running a policy in torch: on a GPU, or when there is no usable traced graph."""

from collections.abc import Mapping

import torch
from typing_extensions import override

from trainer_service.config.network import PolicySettings
from trainer_service.core.arrays import Array
from trainer_service.core.errors import CorralError
from trainer_service.core.specs import BehaviorSpec
from trainer_service.policy.export import acting_graph
from trainer_service.policy.policy import Policy
from workers.rollout.inference import Inference


class EagerInference(Inference):
    """Runs `acting_graph.act`, the function from which the ONNX graph is traced."""

    def __init__(self, spec: BehaviorSpec, network_json: str, device: str = "cpu") -> None:
        """Build the policy from `network_json`, a serialised `PolicySettings`.

        Raises:
            CorralError: The device cannot be used.
        """
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False  # TF32 would skew PPO's probability ratios.
        self._policy = Policy(spec, PolicySettings.model_validate_json(network_json))
        self._device = device
        try:
            self._policy.to(device)
        except (AssertionError, RuntimeError, ImportError) as error:  # varies by torch build
            raise CorralError(f"A worker cannot use --worker-device {device}: {error}") from None

    @override
    def load(self, weights: bytes) -> None:
        self._policy.load_weights(weights)

    @override
    def act(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with torch.inference_mode():
            tensors = {
                name: torch.from_numpy(array).to(self._device) for name, array in inputs.items()
            }
            outputs = acting_graph.act(self._policy, tensors)
            return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
