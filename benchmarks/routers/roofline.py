"""How long a GPU takes over one engine step, by a roofline model.

A kernel takes the longer of the time to read its operands and the time to do its arithmetic. Peak
rates are from NVIDIA's data sheets, and shapes from the models' published configurations. This
module shares nothing with the scheduler or the simulator, and vLLM's environment imports it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

# These are assumptions: the shares of the peak rates that kernels reach, and their fixed costs.
BANDWIDTH_SHARE, COMPUTE_SHARE = 0.8, 0.6
LAUNCHES_S_PER_LAYER, ALL_REDUCE_LATENCY_S = 30e-6, 5e-6
ACTIVATION_BYTES = 2


@dataclass(frozen=True)
class Gpu:
    memory_bytes_per_s: float
    #: Without sparsity. FP8 has twice this rate.
    bf16_flops: float
    #: In each direction.
    link_bytes_per_s: float


@dataclass(frozen=True)
class Model:
    layers: int
    #: The layers that attend to the whole context. A short sliding window is taken to be free.
    full_attention_layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    expert_width: int
    vocabulary: int
    bytes_per_kv_value: float
    bytes_per_attention_weight: float
    bytes_per_expert_weight: float
    multiplies_in_fp8: bool
    #: A dense model has one expert.
    experts: int = 1
    experts_per_token: int = 1

    def experts_touched(self, tokens: int) -> float:
        """Returns how many of a layer's experts a step reads, if tokens choose them evenly."""
        return self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens)


H100 = Gpu(3.35e12, 989e12, 450e9)
H200 = Gpu(4.8e12, 989e12, 450e9)
LLAMA_70B_FP8 = Model(
    layers=80,
    full_attention_layers=80,
    width=8192,
    heads=64,
    kv_heads=8,
    head_size=128,
    expert_width=28_672,
    vocabulary=128_256,
    bytes_per_kv_value=1,
    bytes_per_attention_weight=1,
    bytes_per_expert_weight=1,
    multiplies_in_fp8=True,
)
GPT_OSS_120B = Model(
    layers=36,
    full_attention_layers=18,
    width=2880,
    heads=64,
    kv_heads=8,
    head_size=64,
    expert_width=2880,
    vocabulary=201_088,
    bytes_per_kv_value=2,
    bytes_per_attention_weight=2,
    bytes_per_expert_weight=4.25 / 8,  # MXFP4
    multiplies_in_fp8=False,
    experts=128,
    experts_per_token=4,
)


@dataclass(frozen=True)
class Engine:
    """A model that is split over some GPUs by tensor parallelism."""

    model: Model
    gpu: Gpu
    gpus: int
    #: The size of its KV cache.
    kv_tokens: int

    def step_s(self, batch: Sequence[tuple[int, int]]) -> float:
        """Times a step, given each request's new tokens and the tokens that come before them."""
        if not batch:
            return 0.0
        model, tokens = self.model, sum(new for new, _ in batch)
        layer_s = LAUNCHES_S_PER_LAYER + self._weights_s(tokens) + 2 * self._all_reduce_s(tokens)
        attention_s = sum(self._attention_s(new, before) for new, before in batch)
        logits = model.width * model.vocabulary
        logits_s = self._kernel_s(logits * ACTIVATION_BYTES, 2 * logits * len(batch))
        return model.layers * layer_s + model.full_attention_layers * attention_s + logits_s

    def _weights_s(self, tokens: int) -> float:
        model = self.model
        projections = 2 * model.width * model.head_size * (model.heads + model.kv_heads)
        expert = 3 * model.width * model.expert_width
        flop_per_weight = tokens if model.multiplies_in_fp8 else 2 * tokens
        projections_s = self._kernel_s(
            projections * model.bytes_per_attention_weight, projections * flop_per_weight
        )
        return projections_s + self._kernel_s(
            expert * model.experts_touched(tokens) * model.bytes_per_expert_weight,
            expert * model.experts_per_token * flop_per_weight,
        )

    def _attention_s(self, new: int, before: int) -> float:
        model = self.model
        return self._kernel_s(
            2 * model.kv_heads * model.head_size * (before + new) * model.bytes_per_kv_value,
            4 * model.heads * model.head_size * new * (before + new / 2),
        )

    def _all_reduce_s(self, tokens: int) -> float:
        sent = 2 * (self.gpus - 1) / self.gpus * tokens * self.model.width * ACTIVATION_BYTES
        return ALL_REDUCE_LATENCY_S + sent / (self.gpu.link_bytes_per_s * BANDWIDTH_SHARE)

    def _kernel_s(self, bytes_read: float, bf16_flop: float) -> float:
        reading_s = bytes_read / (self.gpu.memory_bytes_per_s * BANDWIDTH_SHARE)
        return max(reading_s, bf16_flop / (self.gpu.bf16_flops * COMPUTE_SHARE)) / self.gpus


ENGINES = {
    "llama-70b-4xh100": Engine(LLAMA_70B_FP8, H100, 4, 1_250_000),
    "llama-70b-2xh200": Engine(LLAMA_70B_FP8, H200, 2, 1_050_000),
    # Its cache is smaller than the GPUs allow, so that a small host can send enough to crowd it.
    "gpt-oss-120b-2xh100": Engine(GPT_OSS_120B, H100, 2, 640_000),
}
