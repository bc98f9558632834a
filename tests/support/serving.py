"""Runs `omni-orchestrate serve` on loopback, as a user would, and reads what it sends."""

import io
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import av
import httpx2
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

FORMATS = ["mp3", "opus", "aac", "flac", "wav", "pcm"]
GRAPHS = Path(__file__).parent / "served"
PATIENCE = 120


def eventually(check):
    deadline = time.monotonic() + PATIENCE
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, folder, graph, *arguments, key=None, wait=True):
        self._log = folder / "server.log"
        environment = {name: value for name, value in os.environ.items() if name != "OMNI_ORCHESTRATE_API_KEY"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "omni_orchestrate", "serve", str(graph), "--port", "0", *map(str, arguments)],
                env=environment | ({"OMNI_ORCHESTRATE_API_KEY": key} if key else {}),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self.url = self.logged(r"Listening on (http:[][\w/.:]+)")[1]
            if wait:
                self.logged("Ready. ")
        except BaseException:
            self.process.terminate()
            raise
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=self.headers, timeout=PATIENCE, trust_env=False)
        own = httpx2.Client(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, http_client=own)

    @property
    def log(self):
        return self._log.read_text()

    def logged(self, pattern):
        def look():
            running = self.process.poll() is None
            found = re.search(pattern, self.log)
            assert found or running, self.log
            return found

        return eventually(look)

    def replicas(self):
        return {replica["stage"]: replica for replica in self.http.get("/ready").json()["replicas"]}

    def active(self):
        return sum(replica["active_requests"] for replica in self.replicas().values())

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def timeline(self, id):
        return eventually(lambda: (reply := self.http.get(f"/v1/timelines/{id}")).is_success and reply.json())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()


def decode(data, format, rate=24000):
    """Float samples. `rate` is what the file must have, but for Opus, which decodes at 48 kHz whatever it was given."""
    if format == "pcm":
        return np.frombuffer(data, "<i2") / 32767
    with av.open(io.BytesIO(data), format={"opus": "ogg"}.get(format, format)) as file:
        stream = file.streams.audio[0]
        assert (stream.rate, stream.channels) == (48000 if format == "opus" else rate, 1)
        resampler = av.AudioResampler("flt", "mono", rate)
        frames = [out for frame in [*file.decode(stream), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def pitch(samples, rate=24000):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
