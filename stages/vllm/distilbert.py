"""DistilBERT's classifier as an out-of-tree model: vLLM's own BERT, with other names for its tensors, and a head.

vLLM has no DistilBERT, and its general route through transformers has no place for the head's first layer.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ModelRegistry
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.models.bert import BertModel
from vllm.model_executor.models.interfaces_base import attn_type, default_pooling_type

_BERT_NAMES = {
    "transformer.layer": "encoder.layer",
    "attention.q_lin": "attention.self.query",
    "attention.k_lin": "attention.self.key",
    "attention.v_lin": "attention.self.value",
    "attention.out_lin": "attention.output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}


class DistilBertClassifier(nn.Module):
    is_pooling_model = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        model = vllm_config.model_config
        width, labels, dtype = model.hf_config.dim, model.hf_config.num_labels, model.head_dtype
        self.bert = BertModel(vllm_config=vllm_config, prefix=f"{prefix}.bert".lstrip("."))
        self.head = nn.Sequential(
            nn.Linear(width, width, dtype=dtype), nn.ReLU(), nn.Linear(width, labels, dtype=dtype)
        )
        self.pooler = DispatchPooler.for_seq_cls(model.pooler_config, classifier=self.head)

    def embed_input_ids(self, input_ids: Tensor) -> Any:
        return self.bert.embed_input_ids(input_ids)

    def forward(
        self, input_ids: Tensor, positions: Tensor, intermediate_tensors: Any = None, inputs_embeds: Any = None
    ) -> Any:
        return self.bert(input_ids=input_ids, positions=positions, inputs_embeds=inputs_embeds)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        body = {"embeddings.token_type_embeddings.weight": torch.zeros(1, self.bert.config.dim)}  # it has no types
        head = {}
        for name, tensor in weights:
            if name.startswith("distilbert."):
                for ours, berts in _BERT_NAMES.items():
                    name = name.replace(ours, berts)
                body[name.removeprefix("distilbert.")] = tensor
            else:
                head[name.replace("pre_classifier", "0").replace("classifier", "2")] = tensor
        self.head.load_state_dict(head)
        return {f"bert.{name}" for name in self.bert.load_weights(body.items())} | {f"head.{name}" for name in head}


def register(config: Any) -> dict[str, Any]:
    """Returns the engine arguments that give BERT the settings it looks for."""
    model = attn_type("encoder_only")(default_pooling_type(seq_pooling_type="CLS")(DistilBertClassifier))
    ModelRegistry.register_model("DistilBertForSequenceClassification", model)
    settings = {"intermediate_size": config.hidden_dim, "hidden_act": config.activation}
    return {"hf_overrides": {**settings, "type_vocab_size": 1, "layer_norm_eps": 1e-12}}
