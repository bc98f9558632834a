"""The thinker on the native engine."""

import hashlib

import torch

from ..contract import Gauges, Job, Setup
from ..engine.cores import Cores
from ..engine.engine import Engine
from ..engine.memory import MemoryShare
from ..errors import RequestError
from ..loading.checkpoint import Weights
from ..loading.tokenizer import Tokenizer
from ..payloads import Prompt
from .family import family_of, native_variant, sampling_for
from .grammars import GrammarCompiler
from .hidden import HiddenFeed, resolve_layers
from .local import LocalThinker
from .model import ThinkerModel, ThinkerSequence
from .prompts import InputProcessor, PromptEmbeds, RawPrompt
from .reply import Reply

_SLOT_POSITIONS = 8192  # a long conversation, which the prefix cache keeps between its turns


class NativeThinker(LocalThinker):
    def __init__(self, setup: Setup) -> None:
        weights = Weights.of(setup)
        share = MemoryShare(weights.device, setup.gpus, _SLOT_POSITIONS)
        self._checkpoint = weights.checkpoint
        native_variant(self._checkpoint)  # refuses any other model before it loads
        family = family_of(self._checkpoint)
        self._tokenizer = Tokenizer(weights)
        self._ends = family.end_tokens(self._checkpoint, self._tokenizer.end_token)
        self.model = ThinkerModel(weights, setup.options)
        config = self.model.decoder.config
        self._depth = config.num_hidden_layers
        self._default_layers = resolve_layers(setup.options.hidden_layers, self._depth, "hidden_layers")
        if "hidden" in setup.outputs:
            self.model.usual_layers = [(), tuple(self._default_layers), tuple(family.talker_layers(self._checkpoint))]
        self.encoders = family.encoders(weights)
        grammars = GrammarCompiler(self._tokenizer, config.vocab_size, setup.wake)
        self.engine = Engine(self.model, setup.options, share)
        sizes = config.vocab_size, config.hidden_size, self.engine.context
        processor = InputProcessor(self._tokenizer, *sizes, bool(self.encoders), family.has_thinking_switch)
        super().__init__(processor, grammars)
        self._cores = Cores(setup.device, setup.threads)
        self._sequences: dict[Job, ThinkerSequence] = {}

    def gauges(self) -> Gauges:
        return self.engine.gauges()

    def remove(self, job: Job) -> None:
        super().remove(job)
        if sequence := self._sequences.pop(job, None):
            self.engine.scheduler.remove(sequence)

    def step_engine(self) -> bool:
        with self._cores.step():
            rows = self.engine.step()
        for row in rows or ():
            assert row.sequence.reply
            row.sequence.reply.finish_if_over()
        return rows is not None

    @torch.inference_mode()
    def begin(self, job: Job, raw: RawPrompt) -> None:
        params = job.params
        if params.lora is not None:
            raise RequestError("`lora` needs `engine: vllm`: the native engine cannot apply an adapter")
        prompt, inserts = Prompt(raw.ids), []
        if raw.embeds is not None:
            embeds = raw.embeds.to(self.model.decoder.device, self.model.decoder.dtype, copy=True).contiguous()
            inserts = [PromptEmbeds(0, embeds, hashlib.sha256(embeds.view(torch.uint8).cpu().numpy().data).digest())]
        elif raw.media:
            assert self.encoders
            with self._cores.step():
                prompt, inserts = self.encoders.expand(raw, lambda length: self.engine.fit(length, None, "max_tokens"))
        ids = prompt.ids or [0] * len(inserts[0].embeds)
        limit = self.engine.fit(len(ids), params.max_tokens, "max_tokens")
        feed = HiddenFeed(job, prompt.ids, len(ids), self._depth, self._default_layers)
        reply = Reply(job, prompt, self._tokenizer, self._ends, limit, feed, raw.calls)
        sequence = self._sequences[job] = ThinkerSequence(
            job=job,
            input_length=len(ids),
            tokens=list(reply.tokens),
            positions=prompt.positions,
            finished=reply.reason is not None,
            prompt=ids,
            has_ids=bool(prompt.ids),
            inserts=inserts,
            sampling=sampling_for(self._checkpoint, params),
            logprobs=params.logprobs,
            reply=reply,
        )
        self.engine.scheduler.add(sequence)
        reply.finish_if_over()
