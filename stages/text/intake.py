"""What the stages that read text share: each job's unread text, its reader, and the order in which jobs run."""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from itertools import islice
from typing import Any, ClassVar

from ..contract import Job, Setup, Stage
from ..errors import RequestError, SetupError
from ..job_queue import JobQueue
from .lexicon import Lexicon
from .locales import VoiceLocale
from .reader import Reader
from .words import Word

# Characters that a job may have waiting, and that one step reads of them, so that a book holds up no one.
BACKLOG = 1024
_FIRST_READ = 128  # enough for a first clause, so that its sound does not wait for the rest to be read


class TextIntake:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._unread: deque[str] = deque()
        self._size = _FIRST_READ
        self.backlog = 0  # characters
        self._words: Iterator[Word] | None = None  # of the text that was last taken, until all are read
        self.ended = self._is_taken = False

    @property
    def is_read(self) -> bool:
        return self._is_taken and self._words is None

    @property
    def has_work(self) -> bool:
        return bool(self._unread or self._words) or (self.ended and not self.is_read)

    @property
    def is_between_reads(self) -> bool:
        """True if the reader has given all the words of the text that was taken, and more text may follow."""
        return self._words is None and not self._is_taken

    def add(self, text: str) -> None:
        self._unread += (text[start : start + _FIRST_READ] for start in range(0, len(text), _FIRST_READ))
        self.backlog += len(text)

    def take(self) -> str:
        """Removes and returns as much written text as one step may read."""
        pieces, stop = [], max(self.backlog - self._size, 0)
        while self.backlog > stop:
            pieces.append(self._unread.popleft())
            self.backlog -= len(pieces[-1])
        self._size = min(2 * self._size, BACKLOG)
        self._is_taken = self.ended and not self._unread
        return "".join(pieces)

    def read(self) -> list[Word]:
        """Reads as much text as one step may, and returns its words."""
        if not self.has_work:
            return []
        if self._words is None:
            text = self.take()
            self._words = self.reader.read(text, last=self._is_taken)
        if len(words := list(islice(self._words, BACKLOG))) < BACKLOG:
            self._words = None
        return words


class TextJobs(Stage):
    """Base of a stage with `TextOptions` and `TextParams`. A subclass opens jobs in `add`, and defines `work`."""

    inputs: ClassVar[Mapping[str, Any]] = {"text": str}
    resumable = True
    reads_prompt = False

    def __init__(self, setup: Setup, alphabet: Container[str] | None = None) -> None:
        self._alphabet = alphabet
        try:
            self._lexicon = Lexicon(setup.options.lexicon, alphabet)
        except RequestError as error:
            raise SetupError(str(error)) from None
        self._intakes: dict[Job, TextIntake] = {}
        self.queue = JobQueue()

    def warm_up(self, locale: VoiceLocale) -> None:
        """Load the rules for numbers, so that no request pays for that."""
        list(Reader(locale).read("On 2027-02-09 it cost $3.50 for 2 kg.", last=True))

    def open(self, job: Job, locale: VoiceLocale, *, any_script: bool = False) -> Reader:
        # Only the caller's own text may be SSML, so that nothing a thinker writes can fail the request.
        is_own = "text" in job.from_request
        reader = Reader(
            locale,
            [Lexicon(job.params.lexicon, self._alphabet), self._lexicon],
            normalize=job.params.normalize,
            markup=job.params.markup,
            ssml=is_own,
            alphabet=self._alphabet,
            any_script=any_script,
        )
        if is_own and isinstance(job.request.text, str):
            reader.check(job.request.text)
        self._intakes[job] = TextIntake(reader)
        return reader

    def work(self, job: Job, intake: TextIntake) -> bool:
        """Runs one step of one job. Returns True if the job has more work without more input."""
        raise NotImplementedError

    def go_on(self, job: Job) -> bool:
        """Call it when a job has used all its words. Returns True if text remains, and finishes the job at the end."""
        intake = self._intakes[job]
        if intake.is_read:
            job.warnings += intake.reader.warnings
            job.finish()
        return intake.has_work

    def wants_input(self, job: Job) -> bool:
        return self._intakes[job].backlog < BACKLOG

    def has_work(self, job: Job) -> bool:
        return job in self.queue

    def receive(self, job: Job, port: str, data: Any) -> None:
        self._intakes[job].add(data)
        self.queue.offer(job)

    def end(self, job: Job, port: str) -> None:
        self._intakes[job].ended = True
        self.queue.offer(job)

    def step(self) -> bool:
        if (job := self.queue.take()) is None:
            return False
        try:
            if self.work(job, self._intakes[job]):
                self.queue.offer(job)
        except Exception as error:  # one job's text must not fail the others
            job.fail(error)
        return True

    def remove(self, job: Job) -> None:
        self._intakes.pop(job, None)
        self.queue.forget(job)
