"""huggingface's speech-to-speech for benchmarks/conversation.py, with nothing fetched from GitHub or NLTK's site.

Silero VAD comes from its makers' package. Sentences are split by NLTK's Punkt, untrained.
"""

import sys
from importlib.metadata import distribution, entry_points

import nltk
import torch

silero = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
torch.hub.load = lambda *_, **__: (torch.jit.load(str(silero)).eval(), None)
nltk.download = lambda *_: None
nltk.sent_tokenize = lambda text, *_, **__: nltk.PunktSentenceTokenizer().tokenize(text)

if __name__ == "__main__":
    (command,) = entry_points(group="console_scripts", name="speech-to-speech")
    sys.exit(command.load()())
