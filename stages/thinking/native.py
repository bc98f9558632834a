"""The thinker on the native engine."""

import hashlib

import torch

from ..contract import Gauges, Job, Setup
from ..cores import Cores
from ..engine.engine import Engine
from ..engine.memory import Share
from ..errors import RequestError, SetupError
from ..models.checkpoint import Weights
from ..models.tokenizer import Tokenizer
from ..payloads import Prompt
from .base import BaseThinker
from .encoders import Encoders
from .family import OMNI, end_tokens, family_of, sampling_for
from .language import Insert, LanguageModel, Thought
from .prompts import Draft, InputProcessor
from .reply import HiddenFeed, Reply, resolve_layer


class NativeThinker(BaseThinker):
    def __init__(self, setup: Setup) -> None:
        weights = Weights.of(setup)
        share = Share(weights.device, setup.gpus)
        self._checkpoint = weights.checkpoint
        family_of(self._checkpoint)
        self._tokenizer = Tokenizer(weights)
        self._ends = end_tokens(self._checkpoint, self._tokenizer.end_token)
        self.model = LanguageModel(weights, setup.options)
        config = self.model.decoder.config
        self._depth = config.num_hidden_layers
        try:
            self._default_layers = [resolve_layer(layer, self._depth) for layer in setup.options.hidden_layers]
        except RequestError as error:
            raise SetupError(f"`hidden_layers`: {error}") from None
        self.encoders = Encoders(weights) if self._checkpoint.model_type == OMNI else None
        super().__init__(InputProcessor(self._tokenizer, config.vocab_size, config.hidden_size, bool(self.encoders)))
        self.engine = Engine(self.model, setup.options, share)
        self._cores = Cores(setup.device, setup.threads)
        self._thoughts: dict[Job, Thought] = {}

    def gauges(self) -> Gauges:
        return self.engine.gauges()

    def remove(self, job: Job) -> None:
        super().remove(job)
        if thought := self._thoughts.pop(job, None):
            self.engine.scheduler.remove(thought)

    def step(self) -> bool:
        with self._cores.step():
            rows = self.engine.step()
        for row in rows:
            self._finish_if_over(row.sequence)
        return bool(rows)

    @torch.inference_mode()
    def begin(self, job: Job, draft: Draft) -> None:
        params = job.params
        if params.lora is not None:
            raise RequestError("`lora` needs `engine: vllm`: the native engine cannot apply an adapter")
        prompt, inserts = Prompt(draft.ids), []
        if draft.embeds is not None:
            embeds = draft.embeds.to(self.model.decoder.device, self.model.decoder.dtype, copy=True).contiguous()
            inserts = [Insert(0, embeds, hashlib.sha256(embeds.view(torch.uint8).cpu().numpy().data).digest())]
        elif draft.media:
            assert self.encoders
            with self._cores.step():
                prompt, inserts = self.encoders.expand(
                    draft, lambda length: self.engine.fit(length, None, "max_tokens")
                )
        ids = prompt.ids or [0] * len(inserts[0].embeds)
        limit = self.engine.fit(len(ids), params.max_tokens, "max_tokens")
        feed = HiddenFeed(job, prompt.ids, len(ids), self._depth, self._default_layers)
        reply = Reply(job, prompt, self._tokenizer, self._ends, limit)
        thought = self._thoughts[job] = Thought(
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
            feed=feed,
        )
        self.engine.scheduler.add(thought)
        self._finish_if_over(thought)

    def _finish_if_over(self, thought: Thought) -> None:
        assert thought.reply and thought.feed
        if thought.reply.reason and not thought.feed.wants(thought.length):
            thought.job.finish(thought.reply.reason)
