"""The `speakable` stage rewrites text as it is said, such as "$3" as "three dollars". It goes before any talker."""

from collections.abc import Iterable

from ..contract import Job, Role, Setup
from .intake import TextIntake, TextJobs
from .locales import find_locale, locale_for
from .settings import Tag, TextOptions, TextParams
from .words import Word


class SpeakableOptions(TextOptions, frozen=True):
    locale: Tag = "en-US"
    other_scripts: bool = True  # whether the talker reads scripts other than the locale's


class Speakable(TextJobs):
    outputs = {"text": str}
    Options = SpeakableOptions
    Params = TextParams
    role = Role.REWRITES
    replay_cost = 0.001  # nearly all of its time is spent waiting for the talker

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._options: SpeakableOptions = setup.options
        self.warm_up(find_locale(self._options.locale))
        self._last: dict[Job, Word] = {}  # the last word that each job has sent

    def add(self, job: Job) -> None:
        self.open(job, locale_for(job.request.language, self._options.locale), any_script=self._options.other_scripts)

    def work(self, job: Job, intake: TextIntake) -> bool:
        text = intake.take() if not job.params.normalize else self._join(job, intake.read())
        if text:
            job.emit("text", text)
        return self.go_on(job)

    def _join(self, job: Job, words: Iterable[Word]) -> str:
        pieces = []
        for word in words:
            last = self._last.get(job)
            if word.text:
                pieces.append(f"{' ' if last else ''}{word.text}{word.mark}")
                self._last[job] = word
            elif word.mark and last and not last.mark:
                pieces.append(word.mark)
                self._last[job] = word
        return "".join(pieces)

    def remove(self, job: Job) -> None:
        super().remove(job)
        self._last.pop(job, None)
