"""A program that compiles the grammar on its standard input, and is killed if that takes too much time or memory.

No count of a schema's parts tells its cost: 4 kB of `$ref` can expand to gigabytes. A thread could not be stopped.
"""

import resource
import signal
import sys

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 0.5  # not of the clock, so that a busy machine refuses no more than an idle one
MEMORY_MIB = 256

if __name__ == "__main__":
    grammar, tokenizer = sys.stdin.buffer.read().decode(), LLTokenizer("byte")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MIB << 20, MEMORY_MIB << 20))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    LLMatcher(tokenizer, grammar, log_level=0)
