"""A small family shaped like Orpheus: one codebook, no code predictor, and a codec that looks ahead, as DAC does."""

import runpy

import torch
import torch.nn.functional as F
import transformers

from omni_orchestrate.stages import kit
from omni_orchestrate.stages.codec import streaming
from omni_orchestrate.stages.talker import native
from support.running import ROOT

HUM = runpy.run_path(str(ROOT / "examples/hum/hum.py"))
MODEL, CODES, WIDTH, SAMPLES = ROOT / "examples/hum/model", 64, 32, 40
ATTENTION = kit.DecoderConfig(hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)


class Talker(kit.TalkerFamily):
    frame_seconds, sampling = SAMPLES / 8000, kit.Sampling(temperature=0.9, top_k=20)
    end_code, special_codes, fewest_frames = CODES, range(CODES, CODES + 1), 4

    def __init__(self, weights, setup):
        config, talker = weights.checkpoint.section("talker", kit.DecoderConfig), weights.for_talker(setup.options)[0]
        self.text = kit.EmbeddingTable(weights, weights.stored("text.weight", 256, config.hidden_size))
        self.codes = kit.EmbeddingTable(weights, weights.stored("codes.weight", CODES + 1, config.hidden_size))
        self.decoder = kit.load_decoder(talker / "talker", config, HUM["LLAMA"])
        self.head = kit.load_linear(talker, config.hidden_size, {"head": CODES + 1})

    def new_input(self, job):
        return HUM["Input"]()

    def example_prefill(self, length):
        return HUM["Prompt"]([0] * length)

    def embed_prefill(self, prefill, start, end):
        return self.text(torch.tensor(prefill.ids[start:end]))

    def embed_frames(self, frames):
        return self.codes(frames[:, 0])

    def logits(self, hidden):
        return self.head(hidden)


class Codec(kit.StreamingVocoder):
    codebooks, codebook_size, sample_rate, frame_seconds = 1, CODES, 8000, SAMPLES / 8000

    def build(self, weights):
        table = kit.EmbeddingTable(weights, weights.stored("codec.codes.weight", CODES, WIDTH))
        mix = self.convolution(weights / "mix", WIDTH, WIDTH, taps=5, ahead=2)
        attend = self.transformer(weights / "attend", ATTENTION, HUM["LLAMA"], window=5)
        up = self.transposed(weights / "up", WIDTH, WIDTH, stride=4, taps=2, ahead=2)
        unit = self.convolution(weights / "unit", WIDTH, WIDTH, taps=3, dilation=3, ahead=3)
        skip, pad = self.delay(3, WIDTH), self.padded(1, 1, WIDTH)
        last = [
            lambda x, chunk: unit(x.tanh(), chunk, skip(x, chunk)),
            lambda x, chunk: F.avg_pool1d(pad(x, chunk).mT, 3, 1).mT * 0.3,
            self.transposed(weights / "out", WIDTH, 1, stride=10, taps=2, ahead=5),
        ]
        return [lambda codes, _: table(codes[..., 0]), mix, attend, up, *self.in_tiles(last, 4)]


def install(monkeypatch):
    monkeypatch.setattr(native, "find_family", lambda *_: Talker)
    monkeypatch.setattr(streaming, "find_family", lambda *_: Codec)


def random_weights():
    return kit.Weights(kit.Checkpoint(str(MODEL)), torch.device("cpu"), torch.float32, random=True)


@torch.no_grad()
def greedy(text, count):
    """The talker's frames, from transformers' Llama on the same weights."""
    weights = random_weights()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**weights.checkpoint.config["talker"]))
    names = {"model.embed_tokens.weight": "codes.weight", "lm_head.weight": "head.weight"}
    for name, tensor in model.named_parameters():
        tensor.copy_(weights.get(names.get(name, name.replace("model.", "talker.")), *tensor.shape))
    prompt = weights.get("text.weight", 256, model.config.hidden_size)[None, list(text.encode())]
    made = model.generate(inputs_embeds=prompt, min_new_tokens=4, max_new_tokens=count, eos_token_id=CODES)
    return [[code] for code in made[0].tolist() if code != CODES]


def decode_whole(codes):
    """The same codec on a whole signal, in plain torch with its own padding."""
    weights = random_weights()

    def tensors(name, *shape, outputs=WIDTH):
        return weights.get(f"{name}.weight", *shape), weights.get(f"{name}.bias", outputs)

    def attend(_, queries, keys_values):
        keys, values = keys_values.transpose(0, 1).chunk(2)
        mask = torch.ones(len(codes), len(codes), dtype=torch.bool).tril().triu(-4)
        return F.scaled_dot_product_attention(queries.transpose(0, 1), keys, values, mask).transpose(0, 1).flatten(1)

    x = weights.get("codec.codes.weight", CODES, WIDTH)[codes[:, 0]].T
    x = F.conv1d(x, *tensors("mix", WIDTH, WIDTH, 5), padding=2).T.contiguous()
    decoder = kit.load_decoder(weights / "attend", ATTENTION, HUM["LLAMA"])
    x = decoder(x, decoder.rotary(torch.arange(len(x))[:, None].expand(-1, 3)), attend)[0].T
    x = F.conv_transpose1d(x, *tensors("up", WIDTH, WIDTH, 8), stride=4, padding=2)
    x = x + F.conv1d(x.tanh(), *tensors("unit", WIDTH, WIDTH, 3), padding=3, dilation=3)
    x = F.avg_pool1d(x, 3, 1, padding=1) * 0.3
    return F.conv_transpose1d(x, *tensors("out", WIDTH, 1, 20, outputs=1), stride=10, padding=5)[0].clamp(-1, 1).numpy()
