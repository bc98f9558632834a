"""Prints pipecat's own Smart Turn probability for each sound in an .npz file. It runs in the clients' environment."""

import json
import sys

import numpy as np
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3

analyzer = LocalSmartTurnAnalyzerV3()
analyzer.set_sample_rate(16000)
print(json.dumps([analyzer._predict_endpoint(sound)["probability"] for sound in np.load(sys.argv[1]).values()]))
