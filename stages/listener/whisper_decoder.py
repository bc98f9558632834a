"""Whisper's decoder, for a batch of windows. The windows share its matrix products."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import WhisperConfig

from ..layers.decoder import load_layer_norm
from ..layers.kernels import EmbeddingTable, linear
from ..loading.checkpoint import Weights
from .whisper_encoder import Layer, load_projections


class _Layer(Layer):
    def __init__(self, weights: Weights, width: int, inner: int) -> None:
        super().__init__(weights, width, inner)
        self.memory = load_projections(weights / "encoder_attn", width, "k", "v")
        self._query, self._mix = (load_projections(weights / "encoder_attn", width, name) for name in ("q", "out"))
        self._cross_norm = load_layer_norm(weights / "encoder_attn_layer_norm", width)

    def cross(self, x: Tensor, update: Tensor, attention: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        x, normed = self._cross_norm(x, update)
        return x, self._mix(attention(self._query(normed)))


class WhisperDecoder:
    def __init__(self, weights: Weights, config: WhisperConfig) -> None:
        self.weights, self.following = weights, _following(weights, config)
        self.width, self.heads = config.d_model, config.decoder_attention_heads
        self.longest = config.max_target_positions
        table = weights.stored("embed_tokens.weight", config.vocab_size, self.width)
        self._embedding, self.head = EmbeddingTable(weights, table), linear(weights, table)
        self._positions = weights.get("embed_positions.weight", self.longest, self.width)
        self.layers = [
            _Layer(weights / "layers" / index, self.width, config.decoder_ffn_dim)
            for index in range(config.decoder_layers)
        ]
        self._norm = load_layer_norm(weights / "layer_norm", self.width)

    def batch(self, lengths: list[int]) -> "Batch":
        """`lengths` are the positions of each window's sound."""
        if self.weights.bits:
            return _KernelBatch(self, lengths)
        return TorchBatch(self, lengths, is_joint=self.weights.device.type != "cpu")

    @torch.inference_mode()
    def is_batch_invariant(self, windows: int) -> bool:
        """True if a window gets the same bits in a batch as alone. FBGEMM's products give them, and oneDNN's do not."""
        batch, ids = self.batch([1] * windows), [[id] for id in range(windows)]
        alone = self.head(batch.step([0], [0], ids[:1])[0])
        together = (batch.step(list(range(n)), [0] * n, ids[:n])[0] for n in {min(2, windows), windows})
        return all(torch.equal(self.head(hidden)[:1], alone) for hidden in together)

    def embed(self, starts: list[int], ids: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Returns the inputs as [windows * ids, width], and their positions as [windows, ids]."""
        positions = (torch.tensor(starts)[:, None] + torch.arange(len(ids[0]))).to(self.weights.device)
        return (self._embedding(torch.tensor(ids)) + self._positions[positions]).flatten(0, 1), positions

    def run(
        self, x: Tensor, own: Callable[[int, Tensor, Tensor], Tensor], cross: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """Both kinds of attention take the layer's index first."""
        update = None
        for index, layer in enumerate(self.layers):
            x, update = layer.attend(x, update, partial(own, index))
            x, update = layer.mlp(*layer.cross(x, update, partial(cross, index)))
        return self._norm(x, update)[1]


def _following(weights: Weights, config: WhisperConfig) -> list[tuple[int, int]]:
    """Returns the layers and heads whose cross-attention follows the sound. If none is named, the later layers' do."""
    layers, heads = config.decoder_layers, range(config.decoder_attention_heads)
    named = weights.checkpoint.generation.get("alignment_heads") or []
    known = [(layer, head) for layer, head in named if layer < layers and head in heads]
    return known or [(layer, head) for layer in range(layers // 2, layers) for head in heads]


class TorchBatch:
    """Holds the KV caches of some windows, for their sounds and for their tokens so far.

    A joint batch attends for all its windows in one padded call, which suits a GPU. Otherwise each window attends
    alone, so that its neighbours' lengths do not change the order of its sums.
    """

    def __init__(self, decoder: WhisperDecoder, lengths: list[int], is_joint: bool) -> None:
        self._decoder, self._lengths, self._is_joint = decoder, lengths, is_joint
        weights, shape = decoder.weights, (len(decoder.layers), len(lengths), 2, decoder.heads)
        new = partial(torch.zeros, dtype=weights.dtype, device=weights.device)
        self._sounds, self._tokens = (
            new(*shape, positions, decoder.width // decoder.heads) for positions in (max(lengths), decoder.longest)
        )
        self._last = torch.tensor(lengths, device=weights.device)[:, None] - 1

    def put(self, window: int, states: Tensor) -> None:
        """Takes the encoder's states."""
        for layer, sounds in zip(self._decoder.layers, self._sounds, strict=True):
            memory = layer.memory(states).view(len(states), 2, self._decoder.heads, -1)
            sounds[window, :, :, : len(states)] = memory.permute(1, 2, 0, 3)

    def step(self, windows: list[int], starts: list[int], ids: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Feeds equally many ids to each of `windows`, from its position in `starts`. Later positions are forgotten.

        For each id in turn, it returns a hidden state, and the attention that each position of the sound got.
        """
        x, positions = self._decoder.embed(starts, ids)
        rows, shape = torch.tensor(windows, device=x.device), (*positions.shape, self._decoder.heads, -1)
        followed = x.new_zeros(*positions.shape, self._sounds.shape[-2])
        groups = [slice(len(windows))] if self._is_joint else [slice(at, at + 1) for at in range(len(windows))]

        def attend(queries: Tensor, cache: Tensor, ends: list[int], last: Tensor, heads: list[int]) -> Tensor:
            """A query sees the positions up to its `last`."""
            queries, parts = queries.view(shape).transpose(1, 2), []
            for group in groups:
                low, high, end = windows[group][0], windows[group][-1] + 1, max(ends[group])
                keys, values = cache[low:high, :, :, :end].unbind(1)
                # Windows in between that have ended get empty queries, which is cheaper than gathering the others.
                own, places = queries.new_zeros(high - low, *queries.shape[1:]), rows[group] - low
                own[places] = queries[group] * queries.shape[-1] ** -0.5
                is_unseen = torch.arange(end, device=x.device) > last[group, None, :, None]
                scores = own @ keys.mT
                scores[places] = shares = scores[places].masked_fill_(is_unseen, -torch.inf).softmax(-1)
                for head in heads:
                    followed[group, :, :end] += shares[:, head]
                parts.append((scores @ values)[places])
            return torch.cat(parts).transpose(1, 2).reshape(x.shape)

        def own(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            self._tokens[layer][rows[:, None], :, :, positions] = keys_values.view(*shape[:2], 2, *shape[2:])
            return attend(queries, self._tokens[layer], [start + len(ids[0]) for start in starts], positions, [])

        def cross(layer: int, queries: Tensor) -> Tensor:
            heads = [head for index, head in self._decoder.following if index == layer]
            return attend(queries, self._sounds[layer], [self._lengths[at] for at in windows], self._last[rows], heads)

        return self._decoder.run(x, own, cross), followed.flatten(0, 1)


class _KernelBatch:
    """Does as `TorchBatch` does. A step is one recorded program of the CPU kernels."""

    _MOST_ROWS = 64

    def __init__(self, decoder: WhisperDecoder, lengths: list[int]) -> None:
        from ..layers.cpu.attention import BLOCK, paged_attention
        from ..layers.cpu.full_attention import DIM, PackedSignals
        from ..layers.cpu.launch import Program

        self._decoder, heads, layers = decoder, decoder.heads, range(len(decoder.layers))
        self._sounds = sounds = [PackedSignals(torch.tensor(lengths), heads) for _ in layers]
        tables = torch.arange(len(lengths) * -(-decoder.longest // BLOCK)).view(len(lengths), -1)
        tokens = torch.empty(len(layers), tables.numel(), BLOCK, 2 * heads, DIM)
        places = torch.full((len(layers), heads), -1)
        for place, head in enumerate(decoder.following):
            places[head] = place
        shares = torch.zeros(self._MOST_ROWS, len(decoder.following), sounds[0].room)

        def step(x: Tensor, lines: Tensor) -> list[Tensor]:
            def own(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
                return paged_attention(queries.view(-1, heads, DIM), keys_values, tokens[layer], tables, lines, 0)

            def cross(layer: int, queries: Tensor) -> Tensor:
                return sounds[layer].attend(queries, lines, (places[layer], shares))

            return [decoder.run(x, own, cross), shares]

        examples = torch.empty(self._MOST_ROWS, decoder.width), torch.empty(self._MOST_ROWS, 2, dtype=torch.int64)
        self._program = Program(step, *examples)

    def put(self, window: int, states: Tensor) -> None:
        for layer, sounds in zip(self._decoder.layers, self._sounds, strict=True):
            sounds.put(window, layer.memory(states))

    def step(self, windows: list[int], starts: list[int], ids: list[list[int]]) -> tuple[Tensor, Tensor]:
        x, positions = self._decoder.embed(starts, ids)
        lines = torch.stack([torch.tensor(windows).repeat_interleave(len(ids[0])), positions.flatten() + 1], 1)
        states, followed = [], []
        for chunk in zip(torch.split(x, self._MOST_ROWS), torch.split(lines, self._MOST_ROWS), strict=True):
            hidden, shares = self._program(*chunk)
            states.append(hidden.clone())
            followed.append(shares.sum(1))
        return torch.cat(states), torch.cat(followed)


Batch = TorchBatch | _KernelBatch
